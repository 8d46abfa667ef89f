"""Ties a finding to the thread and instruction that caused it, even when that was long ago."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .errors import Fault, Finding, UnsupportedError
from .history import Mark
from .threads import WARP, T, Team


class Origin(NamedTuple):
    """Thread `lane` of `team`, executing instruction number `site`."""

    team: Team
    lane: int
    site: int

    @property
    def warp(self) -> int:
        return self.team.first_warp + self.lane // WARP

    def state(self, kind: type[T]) -> T:
        """This thread's instance of `kind`, made from this origin on first use."""
        table = self.team.table(kind)
        if self.lane not in table:
            table[self.lane] = kind(self)  # type: ignore[call-arg]
        return table[self.lane]

    def locate(self, error: Fault | UnsupportedError) -> Exception:
        program = self.team.launch.program
        text = f"kernel {program.name}, {self.team.name(self.lane)}: {program.describe(self.site)}\n{error}"
        if not isinstance(error, Fault):
            return UnsupportedError(text)
        mark = Mark((self.warp,), program.brief(self.site), str(error))
        return Finding(error.kind, text, self.team.wave.timeline(error.kind, [mark]))

    def later(self, work: Callable[[], None]) -> None:
        """Do `work` at a random moment at which no thread can run."""

        def event() -> None:
            try:
                work()
            except Fault as fault:
                raise self.locate(fault) from None

        self.team.launch.events.append(event)
