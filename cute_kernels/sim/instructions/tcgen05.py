"""Blackwell's tensor-core queue: multiplies and copies into tensor memory, done in order once a commit falls due."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ..decoder import Decoder, instruction
from ..errors import Fault, Kind, UnsupportedError
from ..formats import F16, F32, PRED, S32, TYPES, U16, U32, U64, Float, Type
from ..machine import Block
from ..memory import CHUNK
from ..ordering import Access, join
from ..origin import Origin
from ..syntax import Address
from ..threads import WARP
from . import access, mbarrier
from .operands import K_BYTES, WIDE_ATOMS, SharedMatrix, accumulate, numbers, shared_matrix
from .tmem import LANES, TensorMemory
from .transfers import Values, for_each_thread, in_rank, ranks_of

_SWIZZLES = {0: 0, 1: WIDE_ATOMS, 2: 128, 4: 64, 6: 32}
_INPUTS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::i8": {0: "u8", 1: "s8"},
}
_RESULTS = {"kind::f16": (F16, F32), "kind::tf32": (F32,), "kind::f8f6f4": (F16, F32), "kind::i8": (S32,)}


class _Queue:
    """One thread's operations and commits."""

    def __init__(self, origin: Origin) -> None:
        self.ordering, self.warp = origin.team.wave.ordering, origin.warp
        remedy = "The same thread must execute tcgen05.commit, and this one must wait for that barrier."
        self.agent = self.ordering.add_agent(f"the tensor cores, for {origin.team.name(origin.lane)}", remedy)
        self.work: deque[Callable[[], None]] = deque()
        self.issued = self.done = 0

    def add(self, work: Callable[[], None]) -> None:
        self.work.append(work)
        self.issued += 1

    def next_access(self, site: int) -> Access:
        return self.ordering.by_agent(self.warp, self.agent, self.issued + 1, site)

    def run_until(self, count: int) -> None:
        while self.done < count:
            self.done += 1
            self.work.popleft()()


def _blocks(origin: Origin, paired: bool) -> list[Block]:
    """The blocks that an operation works on."""
    block, wave = origin.team.block, origin.team.wave
    if not paired:
        return [block]
    if block.rank % 2:
        raise Fault(Kind.ILLEGAL_OPERAND, "the odd block of a pair issues it; let only the even block do so")
    wave.peer(block.rank + 1).check_alive()
    return [block, wave.peer(block.rank + 1)]


def _matrix(
    block: Block, descriptor: int, rows: int, of: Type, mn_major: bool, by: Access, parts: int = 2
) -> SharedMatrix:
    if descriptor >> 46 & 7 != 1 or descriptor >> 61 not in _SWIZZLES:
        rule = "bits 46 to 48 must hold 1, and bits 61 to 63 a swizzle of 0, 1, 2, 4 or 6"
        raise Fault(Kind.ILLEGAL_OPERAND, f"the shared-memory descriptor is {descriptor:#x}; {rule}")
    matrix = shared_matrix(block, descriptor, _SWIZZLES[descriptor >> 61], rows, of, mn_major, parts)
    if block.wave.shadow:
        block.wave.shadow.read(matrix.cells, by)
    return matrix


class _Form(NamedTuple):
    """A decoded instruction descriptor."""

    result: Type
    a: Type
    b: Type
    m: int
    n: int
    a_mn_major: bool
    b_mn_major: bool
    negates: bool
    saturating: bool
    lanes: np.ndarray
    """Where a block's rows lie. With several rows of lanes, each takes an equal share of the columns."""


@lru_cache(maxsize=256)
def _form(word: int, kind: str, blocks: int, stationary: bool) -> _Form:
    def field(start: int, width: int = 1) -> int:
        return word >> start & (1 << width) - 1

    if field(2) or (kind == "kind::f8f6f4" and {field(7, 3), field(10, 3)} & {3, 4, 5}):
        raise UnsupportedError("sparse operands and those of 4 or 6 bits are not modelled")
    a, b, result = _INPUTS[kind].get(field(7, 3)), _INPUTS[kind].get(field(10, 3)), (F16, F32, S32, None)[field(4, 2)]
    m, n, problem = field(24, 5) << 4, field(17, 6) << 3, f"the instruction descriptor {word:#x}"
    if not a or not b or not result or result not in _RESULTS[kind] or (result is F16 and "bf16" in (a, b)):
        raise Fault(Kind.ILLEGAL_OPERAND, f"{problem} names types that .{kind} does not multiply")
    heights, widths = ((32, 64, 128), (64, 128, 256)) if stationary else ((64 * blocks, 128 * blocks), None)
    if m not in heights or n not in (widths or range(8 * blocks, 257, 8 * blocks)):
        rule = f"M must be one of {heights} and N {f'one of {widths}' if widths else f'a multiple of {8 * blocks}'}"
        raise Fault(Kind.ILLEGAL_OPERAND, f"{problem} has M = {m} and N = {n}; {rule}, up to 256")
    lanes = np.arange(LANES).reshape(-1, m // blocks)
    if m == 64 and not stationary:
        lanes = np.arange(LANES).reshape(4, WARP)[:, :16].reshape(1, -1)
    flags = bool(field(15)), bool(field(16)), field(13) != field(14), bool(field(3))
    return _Form(result, TYPES[a], TYPES[b], m, n, *flags, lanes)


def _area(
    block: Block, address: int, lanes: np.ndarray, width: int, by: Access, writing: bool
) -> tuple[np.ndarray, slice]:
    """Check an access to `width` columns of `lanes` from `address`, and return its lanes and columns."""
    lanes, column = lanes + (address >> 16), address & 0xFFFF
    if lanes.max() >= LANES or (address >> 16) % 16:
        raise Fault(
            Kind.TENSOR_MEMORY, f"the address {address:#x} names lane {address >> 16}, where the tile cannot start"
        )
    block.state(TensorMemory).touch(
        lanes.ravel(), np.arange(column, column + width), by._replace(async_proxy=False), writing
    )
    return lanes, slice(column, column + width)


class _Share(NamedTuple):
    """One block's part of a multiply."""

    words: np.ndarray
    a: SharedMatrix | tuple[np.ndarray, slice]
    d: tuple[np.ndarray, slice]
    frozen: np.ndarray | None
    """The lanes that keep their values."""

    def compute(self, form: _Form, b: np.ndarray, keep: float) -> None:
        if isinstance(self.a, SharedMatrix):
            a = self.a.read()
        else:
            a = numbers(np.ascontiguousarray(self.words[self.a]).view(form.a.bits), form.a)
        product = a @ b.reshape(len(form.lanes), -1, b.shape[1]).swapaxes(1, 2)
        before, of = self.words[self.d], form.result
        old = before.astype(of.bits, copy=False) if keep else None
        if isinstance(of, Float) and 0 < keep < 1:
            old = of.encode(of.decode(old) * keep)
        new = accumulate(old, -product if form.negates else product, of, form.saturating)
        self.words[self.d] = new if self.frozen is None else np.where(self.frozen[self.d[0], None], before, new)


def _execute(form: _Form, shares: list[_Share], b_parts: list[SharedMatrix], keep: float) -> None:
    b = np.concatenate([part.read() for part in b_parts])
    for share in shares:
        share.compute(form, b, keep)


def _frozen(mask: Sequence[int]) -> np.ndarray | None:
    if not any(mask):
        return None
    return np.unpackbits(np.array(mask, np.uint32).view(np.uint8), bitorder="little").astype(np.bool_)


@instruction("tcgen05.mma")
def multiply(d: Decoder) -> None:
    paired, kind, stationary = d.require("cta_group::") == "cta_group::2", d.require(*_INPUTS), d.flag("ws")
    d.ignore("collector::")
    target, left, right, described, *rest = d.operands
    masks = d.sources(rest.pop(0), U32) if isinstance(rest[0], tuple) else []
    into, a = d.pointer(target), d.pointer(left) if isinstance(left, Address) else None
    a_slot, b, word = a.slot if a else d.source(left, U64), d.source(right, U64), d.source(described, U32)
    adds, extra = d.source(rest[0], PRED), d.source((*rest, 0)[1], U64)

    def issue(origin: Origin, values: Values) -> None:
        if stationary and values[extra]:
            raise UnsupportedError("masks of zero columns are not modelled")
        blocks, queue = _blocks(origin, paired), origin.state(_Queue)
        form, by = _form(values[word], kind, len(blocks), stationary), queue.next_access(origin.site)
        if a and form.a_mn_major:
            raise Fault(Kind.ILLEGAL_OPERAND, "A is in tensor memory and marked as transposed; it must be K-major")
        shares, (folds, rows) = [], form.lanes.shape
        for index, block in enumerate(blocks):
            source: SharedMatrix | tuple[np.ndarray, slice]
            if a:
                source = _area(block, a.at(values[a.slot]), form.lanes, K_BYTES // 4, by, writing=False)
            else:
                source = _matrix(block, values[a_slot], rows, form.a, form.a_mn_major, by)
            area = _area(block, into.at(values[into.slot]), form.lanes, form.n // folds, by, writing=True)
            frozen = _frozen([values[slot] for slot in masks[4 * index : 4 * index + 4]])
            shares.append(_Share(block.state(TensorMemory).words, source, area, frozen))
        b_parts = [_matrix(block, values[b], form.n // len(blocks), form.b, form.b_mn_major, by) for block in blocks]
        queue.add(partial(_execute, form, shares, b_parts, values[adds] * 0.5 ** values[extra]))

    for_each_thread(d, [into.slot, a_slot, b, word, adds, extra, *masks], issue)


# For each shape of `tcgen05.cp`: the 16-byte parts of a row, and the row that each lane receives.
_LANE = np.arange(LANES)
_COPIES = {
    ("128x256b", ""): (2, _LANE),
    ("128x128b", ""): (1, _LANE),
    ("64x128b", "warpx2::02_13"): (1, _LANE % 64),
    ("64x128b", "warpx2::01_23"): (1, _LANE // 64 * WARP + _LANE % WARP),
    ("32x128b", "warpx4"): (1, _LANE % WARP),
}


@instruction("tcgen05.cp")
def copy(d: Decoder) -> None:
    paired = d.require("cta_group::") == "cta_group::2"
    parts, rows = _COPIES[d.require(*dict.fromkeys(shape for shape, _ in _COPIES)), d.option("warpx2::", "warpx4")]
    into, source = d.pointer(d.operands[0]), d.source(d.operands[1], U64)

    def execute(moves: list[tuple[SharedMatrix, tuple[np.ndarray, slice]]]) -> None:
        for matrix, area in moves:
            matrix.block.state(TensorMemory).words[area] = matrix.bits()[rows]

    def issue(origin: Origin, values: Values) -> None:
        queue, moves = origin.state(_Queue), []
        by = queue.next_access(origin.site)
        for block in _blocks(origin, paired):
            matrix = _matrix(block, values[source], int(rows[-1]) + 1, U32, False, by, parts)
            moves.append((matrix, _area(block, into.at(values[into.slot]), _LANE, parts * CHUNK // 4, by, True)))
        queue.add(partial(execute, moves))

    for_each_thread(d, [into.slot, source], issue)


@instruction("tcgen05.commit")
def commit(d: Decoder) -> None:
    d.ignore("cta_group::", "mbarrier::arrive::one", "b64")
    access.state_space(d)
    pointer, mask = d.pointer(d.operands[0]), d.sources(d.operands[1:], U16) if d.flag("multicast::cluster") else []

    def issue(origin: Origin, values: Values) -> None:
        queue, address = origin.state(_Queue), pointer.at(values[pointer.slot])
        addresses = [in_rank(address, rank) for rank in ranks_of(values[mask[0]])] if mask else [address]
        barriers = [mbarrier.find(origin.team, each, [origin.warp]) for each in addresses]
        clock = join(queue.ordering.release(origin.warp), queue.ordering.clock_of(queue.agent, queue.issued))

        def arrive() -> None:
            for barrier in barriers:
                barrier.arrive(1, clock)

        queue.add(arrive)
        origin.later(partial(queue.run_until, queue.issued))

    for_each_thread(d, [pointer.slot, *mask], issue)
