"""`setmaxnreg`: warpgroups trade registers within what their block was launched with."""

from __future__ import annotations

from ..decoder import Decoder, Gate, instruction
from ..machine import Block
from ..threads import WARPGROUP, Strand, Team

_SM_REGISTERS, _MOST, _STEP = 65536, 256, 8


class _Pool:
    """The assembler picks the count at launch; this takes the highest that it could, so a wait here is a real one."""

    def __init__(self, block: Block) -> None:
        directives = block.wave.launch.program.kernel.directives
        teams = [team for team in block.wave.teams if team.block is block]
        resident = len(teams) * WARPGROUP * directives.get("minnctapersm", (1,))[0]
        self.initial = min(_SM_REGISTERS // resident // _STEP * _STEP, *directives.get("maxnreg", ()), _MOST)
        self.held = dict.fromkeys(teams, self.initial)
        block.wave.exit_hooks.append(self.wake)

    def wake(self) -> None:
        for team in self.held:
            team.wake()

    def available_to(self, team: Team) -> int:
        others = sum(
            count * other.width for other, count in self.held.items() if other is not team and other.alive.count
        )
        return (self.initial * len(self.held) * WARPGROUP - others) // team.width


@instruction("setmaxnreg")
def set_registers(d: Decoder) -> None:
    d.per_warpgroup = True
    d.ignore("sync", "aligned", "u32")
    grows, count = d.require("inc", "dec") == "inc", d.literal(d.operands[0])

    def pool(s: Strand) -> _Pool:
        return s.team.block.state(_Pool)

    def explain(s: Strand) -> str:
        start = f"every warpgroup started with {pool(s).initial}"
        return f"wants {count} registers a thread, but the others leave it {pool(s).available_to(s.team)}; {start}"

    def run(s: Strand) -> None:
        pool(s).held[s.team] = count
        pool(s).wake()

    if grows:
        d.emit(Gate(lambda s: pool(s).available_to(s.team) >= count, explain))
    d.emit(run)
