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
    "warp",
    "wgmma",
]
