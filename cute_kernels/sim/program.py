"""A kernel decoded once into straight runs of closures, ready to be launched many times."""

from __future__ import annotations

import linecache
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np

from . import instructions  # noqa: F401  (registers the handlers)
from .decoder import Decoder, Gate, Jump, Op, RegisterFile
from .errors import Fault, Kind, ParseError, UnsupportedError
from .formats import PRED
from .history import notes
from .parser import parse
from .syntax import Kernel, Module
from .threads import InFlight, Strand, blend

_NAME_LIMIT = 72
_STRONG_GLOBAL_READ = re.compile(r"(?!.*\.shared)(atom|ld\.(.*\.)?(volatile|relaxed|acquire|mmio))")


@dataclass(eq=False)
class Segment:
    """Threads wait at `gate`, run `ops`, and go to `target` if predicate `condition` equals `sense`, else onwards."""

    site: int
    gate: Gate | None = None
    ops: list[Op] = field(default_factory=list)
    sites: list[int] = field(default_factory=list)
    target: int | None = None
    condition: int | None = None
    sense: bool = True
    size: int = 0
    """How many instructions start here."""
    # Sets of register slots, one bit each: those read before being written, and those written.
    needs: int = 0
    defines: int = 0

    @cached_property
    def live(self) -> list[int]:
        """The registers whose values on entry still matter."""
        return [slot for slot, bit in enumerate(bin(self.needs)[:1:-1]) if bit == "1"]


class Program:
    def __init__(self, module: Module, kernel: Kernel, label: str | None = None) -> None:
        self.module = module
        self.kernel = kernel
        self.name = label or kernel.name[:_NAME_LIMIT] + "..." * (len(kernel.name) > _NAME_LIMIT)
        self.variables = {each.name: each for each in (*module.variables, *kernel.variables, *kernel.parameters)}
        self.file = RegisterFile(self.variables)
        decoded = [self._decode(site) for site in range(len(kernel.instructions))]
        self.per_warpgroup = any(each.per_warpgroup for each in decoded)
        self.can_order_blocks = any(_STRONG_GLOBAL_READ.match(each.opcode) for each in kernel.instructions)
        self.in_flight_slots = _in_flight_slots(decoded)
        self.segments = [Segment(0)]
        self._assemble(decoded)
        self._find_live_registers()

    def describe(self, site: int) -> str:
        """Instruction number `site`, with the line that it came from."""
        instruction = self.kernel.instructions[site]
        text = f"`{instruction.opcode}` (PTX line {instruction.line})"
        if instruction.source and (file := self.module.files.get(instruction.source[0])):
            text += f" at {file}:{instruction.source[1]}" + (f": {code}" if (code := self.source_line(site)) else "")
        return text

    def source_line(self, site: int) -> str:
        """The text of the line that instruction number `site` was compiled from, if it is known."""
        file, line = self.kernel.instructions[site].source or (-1, 0)
        return linecache.getline(self.module.files.get(file, ""), line).strip()

    def brief(self, site: int) -> str:
        return self.source_line(site) or self.kernel.instructions[site].opcode

    def _decode(self, site: int) -> Decoder:
        decoder = Decoder(self.file, self.kernel.instructions, site)
        try:
            decoder.decode()
        except UnsupportedError as error:
            raise UnsupportedError(f"kernel {self.name}, {self.describe(site)}: {error}") from None
        except (ValueError, IndexError, KeyError) as error:
            raise ParseError(f"kernel {self.name}, {self.describe(site)}: the operands do not fit") from error
        return decoder

    def _assemble(self, decoded: list[Decoder]) -> None:
        jumps = [step for each in decoded for step in each.steps if isinstance(step, Jump)]
        targets = {jump.target for jump in jumps} | {len(decoded)}
        starts = {}
        for each in decoded:
            if each.site in targets:
                starts[each.site] = self._begin(each.site)
            if (guard := self._guard(each)) and _changes_flow(each.steps):
                self._branch(each.site + 1, guard[0], not guard[1])  # Threads that skip a wait do not wait.
                targets.add(each.site + 1)
                guard = None
            self._append(each, guard)
        starts[len(decoded)] = self._begin(len(decoded))
        for segment in self.segments:
            if segment.target is not None:
                segment.target = starts[segment.target]

    def _guard(self, decoder: Decoder) -> tuple[int, bool] | None:
        if not (guard := decoder.instruction.guard):
            return None
        register = decoder.declared(guard)
        if not register or register[1] is not PRED:
            raise ParseError(f"kernel {self.name}, {self.describe(decoder.site)}: {guard.text} is no predicate")
        return register[0], not guard.negated

    def _begin(self, site: int) -> int:
        """Start a segment, unless the last is still empty, and return its number."""
        last = self.segments[-1]
        if last.gate or last.ops or last.target is not None:
            self.segments.append(Segment(site))
        self.segments[-1].site = site
        return len(self.segments) - 1

    def _branch(self, target: int, condition: int | None, sense: bool) -> None:
        segment = self.segments[-1]
        segment.target, segment.condition, segment.sense = target, condition, sense
        self._note([] if condition is None else [condition], [])
        self._begin(segment.site)

    def _note(self, reads: list[int], writes: list[int]) -> None:
        segment = self.segments[-1]
        segment.needs |= sum({1 << slot for slot in reads}) & ~segment.defines
        segment.defines |= sum({1 << slot for slot in writes})

    def _append(self, decoder: Decoder, guard: tuple[int, bool] | None) -> None:
        steps, reads = decoder.steps, decoder.reads
        self.segments[-1].size += 1
        if steps and isinstance(steps[0], Jump):
            self._branch(steps[0].target, *(guard or (None, True)))
            return
        before, after = notes(decoder.instruction.opcode)
        steps = [*before, *steps, *after]
        if watched := self.in_flight_slots.intersection(reads).difference(slot for slot, _ in decoder.carried):
            steps = [self._finished(sorted(watched)), *steps]
        if guard:
            ops = [step for step in steps if not isinstance(step, Gate | Jump)]
            steps, reads = [_predicated(ops, decoder.writes, *guard)], [*reads, *decoder.writes, guard[0]]
        for step in steps:
            if isinstance(step, Gate):
                self.segments[self._begin(decoder.site)].gate = step
            elif isinstance(step, Jump):
                self._branch(step.target, step.condition, True)
            else:
                self.segments[-1].ops.append(step)
                self.segments[-1].sites.append(decoder.site)
            self._note(reads, [])
        self._note([], decoder.writes)

    def _finished(self, slots: list[int]) -> Op:
        def check(s: Strand) -> None:
            for slot in slots:
                if type(value := s.registers[slot]) is InFlight:
                    message = f"an accumulator register is read while it is in flight from {self.describe(value.site)}"
                    raise Fault(Kind.EARLY_READ, f"{message}\nCommit the group and wait for it first.")

        return check

    def _find_live_registers(self) -> None:
        changed = True
        while changed:
            changed = False
            for pc in reversed(range(len(self.segments) - 1)):
                segment = self.segments[pc]
                after = self.segments[segment.target].needs if segment.target is not None else 0
                if segment.target is None or segment.condition is not None:
                    after |= self.segments[pc + 1].needs
                needs = segment.needs | after & ~segment.defines
                changed |= needs != segment.needs
                segment.needs = needs


def _changes_flow(steps: list[Op | Gate | Jump]) -> bool:
    """Whether an instruction waits or branches, other than by a plain jump, which can carry a guard itself."""
    return any(isinstance(step, Gate) or (isinstance(step, Jump) and step.condition is not None) for step in steps)


def _in_flight_slots(decoded: list[Decoder]) -> set[int]:
    """The registers that can hold an unfinished result: those that receive one, and their copies."""
    slots = {slot for each in decoded if each.leaves_in_flight for slot in each.writes}
    copies = [pair for each in decoded for pair in each.carried]
    while more := {target for source, target in copies if source in slots} - slots:
        slots |= more
    return slots


def _predicated(ops: list[Op], writes: list[int], predicate: int, sense: bool) -> Op:
    def run(s: Strand) -> None:
        registers, everyone = s.registers, s.lanes
        condition = registers[predicate]
        if condition.ndim:
            chosen = everyone.where(condition if sense else np.logical_not(condition))
        elif bool(condition) is sense:
            chosen = everyone
        else:
            return
        if chosen.count:
            kept = [(slot, registers[slot]) for slot in writes] if chosen.count < everyone.count else []
            s.lanes = chosen
            for op in ops:
                op(s)
            s.lanes = everyone
            for slot, before in kept:
                registers[slot] = blend(chosen.mask, registers[slot], before)

    return run


@lru_cache(maxsize=64)
def load(ptx: str, name: str | None = None, label: str | None = None) -> Program:
    """The program of the kernel `name` in `ptx`, or of its only kernel. Messages call it `label`, if there is one."""
    module = parse(ptx)
    if name is None and len(module.kernels) == 1:
        (name,) = module.kernels
    if name not in module.kernels:
        raise ValueError(f"kernel={name!r} is not in the PTX; pass one of {list(module.kernels)} as `kernel`")
    return Program(module, module.kernels[name], label)
