"""One module per instruction family. Importing them registers their handlers with the decoder."""

from . import (
    atomics,
    barriers,
    bulk,
    control,
    convert,
    cp_async,
    floating,
    integer,
    load_store,
    matrix,
    mbarrier,
    moves,
    tcgen05,
    tmem,
    warp,
    wgmma,
)

__all__ = [
    "atomics",
    "barriers",
    "bulk",
    "control",
    "convert",
    "cp_async",
    "floating",
    "integer",
    "load_store",
    "matrix",
    "mbarrier",
    "moves",
    "tcgen05",
    "tmem",
    "warp",
    "wgmma",
]
