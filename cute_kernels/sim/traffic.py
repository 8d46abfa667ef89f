"""Races between blocks in global memory.

Blocks of different clusters can only order their accesses through atomic or strong loads. In a kernel that has none,
any byte that one writes and another uses is a race. So accesses are merely listed, and compared when the launch ends.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .errors import Finding, Kind
from .memory import Buffer, Region

if TYPE_CHECKING:
    from .history import Timeline
    from .launch import Launch
    from .threads import Team

_MAX_USES, _MAX_ITEMS, _MAX_CELLS = 2**18, 2**24, 2**28
"""The limits of the search: the instructions and the addresses that are listed, and the size of a tensor."""


class _Use(NamedTuple):
    """One instruction's `items` of `size` bytes. `blocks` is one block's number in the grid, or one for each item."""

    items: np.ndarray | Callable[[], np.ndarray]
    size: int
    blocks: Any
    site: int
    values: np.ndarray | None

    def cells(self, cell: int) -> tuple[np.ndarray, np.ndarray]:
        """A row of cells for each item, and the block of each cell."""
        items, width = np.ravel(self.items() if callable(self.items) else self.items), self.size // cell
        cells = items[:, None] * width + np.arange(width)
        return cells, np.broadcast_to(np.reshape(self.blocks, (-1, 1)), cells.shape)


class Traffic:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._uses: dict[Region, list[_Use]] = {}
        self._count = self._items = 0

    def note(
        self, team: Team, lanes: Any, buffer: Buffer, items: Any, size: int, site: int, values: np.ndarray | None = None
    ) -> None:
        """The team's `lanes` read `items` of `buffer`, which a function may give, or they write `values` there."""
        if isinstance(buffer, Region) and self._count < _MAX_USES and self._items < _MAX_ITEMS:
            blocks = team.wave.first_block + team.slots[0 if team.one_block else lanes]
            self._uses.setdefault(buffer, []).append(_Use(items, size, blocks, site, values))
            self._count, self._items = self._count + 1, self._items + np.size(items)

    def check(self, timeline: Timeline) -> None:
        for region, uses in self._uses.items():
            written = any(use.values is not None for use in uses)
            if written and (race := self._race(region, uses, min(use.size for use in uses))):
                raise Finding(Kind.GLOBAL_RACE, race, timeline)

    def _race(self, region: Region, uses: list[_Use], cell: int) -> str | None:
        """Blocks may write the same value to a place that none of them reads."""
        if len(region.data) // cell > _MAX_CELLS:
            return None
        writers, sites = np.zeros((2, len(region.data) // cell), np.int32)
        spread, size = [(use, *use.cells(cell)) for use in uses], self.launch.cluster_size
        for use, cells, blocks in spread:
            if use.values is not None:
                writers[cells], sites[cells] = blocks + size, use.site
        for use, cells, blocks in spread:
            others = writers[cells] - size
            clashes = (others >= 0) & (others // size != blocks // size)
            if use.values is not None and clashes.any():
                stored = np.ascontiguousarray(use.values).view(np.uint8).reshape(*cells.shape, cell)
                clashes &= (region.gather(cells, cell, np.uint8) != stored).any(-1)
            if clashes.any():
                at, other = int(cells[clashes][0]), int(others[clashes][0])
                return self._describe(use, int(blocks[clashes][0]), other, int(sites[at]), region, at * cell)
        return None

    def _describe(self, use: _Use, block: int, other: int, site: int, region: Region, offset: int) -> str:
        program, index = self.launch.program, self.launch.block_index
        place = f"byte {region.base + offset - region.span.start} of {region.span.name}"
        deed = (
            f"reads {place}, which is written by"
            if use.values is None
            else f"writes {place}, which gets another value from"
        )
        return (
            f"kernel {program.name}, block {index(block)}: {program.describe(use.site)}\n"
            f"it {deed} block {index(other)}: {program.describe(site)}\n"
            "Blocks run in no order; give each its own part, or use atomics or a second launch."
        )
