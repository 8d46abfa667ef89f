"""Warp-level matrix instructions: `ldmatrix`, `stmatrix`, `movmatrix` and `mma.sync`."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from ..decoder import Decoder, instruction
from ..errors import UnsupportedError
from ..formats import U32
from ..memory import CHUNK
from ..threads import WARP, Strand
from . import access
from .operands import accumulate, from_fragments, numbers, to_fragments
from .warp import converge, require_whole_warps


@lru_cache(maxsize=64)
def _row_givers(threads: int, matrices: int) -> np.ndarray:
    """The positions of the threads whose addresses are used."""
    return (np.arange(threads) % WARP < 8 * matrices).nonzero()[0]


def _transposed(rows: np.ndarray) -> np.ndarray:
    """Transpose 8×8 matrices of 16-bit elements, given and returned as rows of four words."""
    return np.ascontiguousarray(rows.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2)).view(np.uint32).reshape(-1, 4)


@instruction("ldmatrix", "stmatrix")
def move_matrices(d: Decoder) -> None:
    d.ignore("sync", "aligned")
    d.require("m8n8")
    d.require("b16")
    count, transpose, space = int(d.require("x1", "x2", "x4")[1]), d.flag("trans"), access.state_space(d)
    loading, site = d.name == "ldmatrix", d.site
    converge(d)
    pointer = d.pointer(d.operands[loading])
    slots = d.targets(d.operands[0], U32) if loading else d.sources(d.operands[1], U32)

    def rows_of(s: Strand) -> list[access.Place]:
        require_whole_warps(s)
        who = access.ALL if count == 4 else _row_givers(s.lanes.count, count)
        return access.places(s, space, access.addresses(s, pointer)[who], CHUNK, site, who)

    def load(s: Strand) -> None:
        rows = access.load(s, rows_of(s), CHUNK, np.uint32, site)
        rows = _transposed(rows) if transpose else rows
        s.write_all(slots, rows.reshape(-1, count, WARP).swapaxes(1, 2).reshape(-1, count))

    def store(s: Strand) -> None:
        found = rows_of(s)
        rows = np.ascontiguousarray(s.read_all(slots).reshape(-1, WARP, count).swapaxes(1, 2)).reshape(-1, 4)
        access.store(s, found, CHUNK, _transposed(rows) if transpose else rows, site)

    d.emit(load if loading else store)


@instruction("movmatrix.sync.aligned.m8n8.trans.b16")
def transpose_matrix(d: Decoder) -> None:
    converge(d)
    source, target = d.source(d.operands[1], U32), d.target(d.operands[0], U32)

    def run(s: Strand) -> None:
        require_whole_warps(s)
        s.write_all([target], _transposed(s.read_all([source])).reshape(-1, 1))

    d.emit(run)


@instruction("mma.sync.aligned")
def multiply(d: Decoder) -> None:
    shape = d.require("m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32", "m8n8k16", "m8n8k4")
    d.require("row")
    d.require("col")
    d.ignore("kind::f8f6f4")
    saturating, (result, left, right, addend) = d.flag("satfinite"), [d.type() for _ in range(4)]
    if result is not addend or (shape == "m8n8k4" and left.size != 8):
        raise UnsupportedError("this shape and mix of types is not modelled")
    height, word = 16 if shape.startswith("m16") else 8, left if left.size == 8 else U32
    width = 1 if result.size == 2 else 2
    converge(d)
    a, b, c = (d.sources(operand, word) for operand in d.operands[1:])
    targets = d.targets(d.operands[0], word)

    def run(s: Strand) -> None:
        require_whole_warps(s)
        rows = numbers(from_fragments(s.read_all(a), left, height), left)
        columns = numbers(from_fragments(s.read_all(b), right, 8), right)
        old = from_fragments(s.read_all(c), result, height, width)
        s.write_all(
            targets, to_fragments(accumulate(old, rows @ columns.swapaxes(1, 2), result, saturating), width, word.bits)
        )

    d.emit(run)
