"""The tilings that the cost model chooses from. tools/tune_gemm.py picks them.

Each tiling is a kernel to compile. A layer has one N, so whatever its M it needs only the tilings of one menu, trimmed
to that N, and the kernel that finishes a global split.
"""

from dataclasses import replace

from cute_kernels.gemm.config import Tiling
from cute_kernels.indexing import ceil_div, round_up

SIZE = 11

# Each menu serves N up to its key.
MENUS = {
    128: (
        Tiling(64, 8, 256, "cooperative", True),
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 32, 128, "cooperative", True),
        Tiling(64, 48, 128, "cooperative", False),
        Tiling(64, 48, 128, "cooperative", True),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(128, 80, 64, "cooperative", False),
        Tiling(128, 80, 64, "cooperative", True),
        Tiling(128, 128, 64, "cooperative", False),
    ),
    192: (
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 32, 128, "cooperative", False),
        Tiling(64, 48, 128, "cooperative", False),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(128, 80, 64, "cooperative", False),
        Tiling(64, 192, 64, "cooperative", False),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(192, 96, 64, "cooperative", False),
        Tiling(128, 192, 64, "overlapped", False),
    ),
    288: (
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 32, 128, "cooperative", False),
        Tiling(64, 48, 128, "cooperative", True),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", True),
        Tiling(128, 80, 64, "cooperative", False),
        Tiling(128, 80, 64, "cooperative", True),
        Tiling(128, 144, 64, "cooperative", False),
        Tiling(128, 144, 64, "cooperative", True),
        Tiling(192, 144, 64, "cooperative", False),
    ),
    448: (
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 32, 128, "cooperative", False),
        Tiling(64, 48, 128, "cooperative", True),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 80, 64, "cooperative", False),
        Tiling(64, 192, 64, "cooperative", False),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(192, 96, 64, "cooperative", False),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 224, 64, "overlapped", False),
    ),
    768: (
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 48, 128, "cooperative", False),
        Tiling(64, 80, 128, "cooperative", True),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(64, 160, 64, "cooperative", True),
        Tiling(128, 96, 64, "cooperative", True),
        Tiling(128, 128, 64, "cooperative", False),
        Tiling(128, 144, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", True),
    ),
    1280: (
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(64, 128, 128, "cooperative", False),
        Tiling(64, 160, 64, "cooperative", True),
        Tiling(128, 112, 64, "cooperative", False),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", True),
        Tiling(128, 240, 64, "overlapped", False),
    ),
    2304: (
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 32, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 144, 64, "cooperative", True),
        Tiling(128, 144, 64, "pingpong", False),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", True),
        Tiling(128, 224, 64, "overlapped", False),
        Tiling(128, 256, 64, "overlapped", False),
    ),
    4608: (
        Tiling(64, 16, 256, "cooperative", True),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(64, 160, 64, "cooperative", True),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 144, 64, "cooperative", True),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", True),
        Tiling(128, 256, 64, "overlapped", False),
        Tiling(256, 208, 64, "cooperative", False),
    ),
    9216: (
        Tiling(64, 32, 128, "cooperative", True),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 96, 64, "cooperative", False),
        Tiling(128, 144, 64, "cooperative", True),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", True),
        Tiling(128, 256, 64, "overlapped", False),
        Tiling(192, 192, 64, "cooperative", True),
        Tiling(256, 192, 64, "cooperative", False),
    ),
    2**31: (
        Tiling(64, 32, 128, "cooperative", True),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(128, 112, 64, "cooperative", False),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", True),
        Tiling(128, 256, 64, "overlapped", False),
        Tiling(192, 192, 64, "cooperative", True),
        Tiling(256, 160, 64, "cooperative", True),
        Tiling(256, 192, 64, "cooperative", False),
    ),
}

# These serve every N: for promoted sums, for tf32 that is not K-major, and for split float32.
PROMOTED = (
    Tiling(64, 8, 128, "cooperative", True),
    Tiling(64, 16, 128, "cooperative", False),
    Tiling(64, 32, 128, "cooperative", True),
    Tiling(64, 64, 128, "cooperative", False),
    Tiling(128, 64, 64, "cooperative", False),
    Tiling(128, 96, 64, "cooperative", False),
    Tiling(128, 128, 64, "cooperative", False),
    Tiling(128, 160, 64, "cooperative", False),
    Tiling(128, 192, 64, "cooperative", False),
    Tiling(128, 192, 64, "cooperative", True),
    Tiling(256, 128, 64, "cooperative", False),
)
TRANSPOSING = (
    Tiling(64, 8, 128, "cooperative", True),
    Tiling(64, 32, 128, "cooperative", True),
    Tiling(64, 64, 128, "cooperative", True),
    Tiling(128, 32, 128, "cooperative", False),
    Tiling(128, 96, 64, "cooperative", True),
    Tiling(128, 128, 64, "cooperative", True),
    Tiling(128, 160, 64, "cooperative", False),
    Tiling(128, 192, 64, "cooperative", True),
    Tiling(128, 256, 64, "cooperative", False),
    Tiling(128, 256, 64, "cooperative", True),
)
SPLIT = (
    Tiling(64, 8, 128, "cooperative", True),
    Tiling(64, 16, 128, "cooperative", True),
    Tiling(64, 32, 128, "cooperative", False),
    Tiling(64, 32, 128, "cooperative", True),
    Tiling(128, 64, 64, "cooperative", False),
    Tiling(128, 64, 64, "cooperative", True),
    Tiling(128, 96, 64, "cooperative", False),
    Tiling(128, 96, 64, "cooperative", True),
    Tiling(128, 128, 64, "cooperative", False),
    Tiling(128, 128, 64, "cooperative", True),
)

TILINGS = tuple(dict.fromkeys(tiling for menu in MENUS.values() for tiling in menu))


def for_columns(n: int) -> tuple[Tiling, ...]:
    return next(menu for limit, menu in MENUS.items() if n <= limit)


def trimmed(tiling: Tiling, n: int, grain: int) -> Tiling:
    """A large tile with the fewest columns, in multiples of `grain`, with which as many tiles cover N."""
    if tiling.swap or tiling.rows < 128:
        return tiling
    return replace(tiling, cols=min(tiling.cols, round_up(ceil_div(n, ceil_div(n, tiling.cols)), grain)))
