"""The tilings that the cost model chooses from. tools/tune_gemm.py picks them.

Each tiling is a kernel to compile. A layer has one N, so whatever its M it needs only the tilings of one menu, and the
kernel that finishes a global split.
"""

from cute_kernels.gemm.config import Tiling

SIZE = 11

# Each menu serves N up to its key.
MENUS = {
    128: (
        Tiling(64, 8, 256, "cooperative", True),
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 32, 128, "cooperative", False),
        Tiling(64, 32, 128, "cooperative", True),
        Tiling(64, 48, 128, "cooperative", False),
        Tiling(64, 48, 128, "cooperative", True),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", True),
        Tiling(64, 128, 128, "cooperative", False),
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
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 80, 64, "cooperative", False),
        Tiling(64, 192, 64, "cooperative", False),
        Tiling(128, 160, 64, "overlapped", False),
        Tiling(128, 192, 64, "overlapped", False),
    ),
    288: (
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 32, 128, "cooperative", False),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", True),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 80, 64, "cooperative", True),
        Tiling(128, 96, 64, "cooperative", False),
        Tiling(128, 112, 64, "cooperative", True),
        Tiling(128, 144, 64, "cooperative", True),
        Tiling(128, 144, 64, "pingpong", False),
        Tiling(192, 144, 64, "cooperative", False),
    ),
    448: (
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 32, 128, "cooperative", False),
        Tiling(64, 48, 128, "cooperative", True),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 80, 64, "cooperative", False),
        Tiling(128, 96, 64, "cooperative", False),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 224, 64, "overlapped", False),
        Tiling(256, 160, 64, "cooperative", False),
    ),
    768: (
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 48, 128, "cooperative", False),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 80, 64, "cooperative", True),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 160, 64, "cooperative", True),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "overlapped", True),
    ),
    1280: (
        Tiling(64, 16, 128, "cooperative", False),
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 48, 128, "cooperative", True),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 128, 128, "cooperative", False),
        Tiling(128, 80, 64, "cooperative", True),
        Tiling(128, 96, 64, "cooperative", True),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 224, 64, "overlapped", False),
    ),
    2304: (
        Tiling(64, 16, 128, "cooperative", True),
        Tiling(64, 32, 128, "cooperative", False),
        Tiling(64, 80, 128, "cooperative", True),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 96, 64, "cooperative", True),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 144, 64, "pingpong", False),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 224, 64, "overlapped", True),
    ),
    4608: (
        Tiling(64, 16, 256, "cooperative", True),
        Tiling(64, 48, 128, "cooperative", False),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(128, 80, 64, "cooperative", True),
        Tiling(128, 96, 64, "cooperative", True),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "pingpong", False),
        Tiling(128, 256, 64, "overlapped", False),
        Tiling(256, 208, 64, "cooperative", False),
    ),
    9216: (
        Tiling(64, 48, 128, "cooperative", False),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 128, 64, "cooperative", True),
        Tiling(128, 96, 64, "cooperative", False),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 144, 64, "cooperative", True),
        Tiling(128, 160, 64, "pingpong", False),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 208, 64, "overlapped", True),
        Tiling(128, 256, 64, "overlapped", False),
        Tiling(256, 192, 64, "cooperative", False),
    ),
    2**31: (
        Tiling(64, 16, 256, "cooperative", True),
        Tiling(64, 64, 128, "cooperative", False),
        Tiling(64, 96, 128, "cooperative", False),
        Tiling(128, 128, 64, "pingpong", False),
        Tiling(128, 144, 64, "cooperative", True),
        Tiling(128, 160, 64, "cooperative", True),
        Tiling(128, 192, 64, "pingpong", False),
        Tiling(128, 224, 64, "overlapped", True),
        Tiling(128, 256, 64, "overlapped", False),
        Tiling(192, 192, 64, "cooperative", False),
        Tiling(256, 192, 64, "cooperative", False),
    ),
}

# These serve every N: for promoted sums, for tf32 that is not K-major, and for split float32.
PROMOTED = (
    Tiling(64, 8, 128, "cooperative", True),
    Tiling(64, 16, 128, "cooperative", True),
    Tiling(64, 32, 128, "cooperative", True),
    Tiling(64, 64, 128, "cooperative", False),
    Tiling(128, 64, 64, "cooperative", False),
    Tiling(128, 96, 64, "cooperative", False),
    Tiling(128, 128, 64, "cooperative", False),
    Tiling(128, 160, 64, "cooperative", False),
    Tiling(128, 192, 64, "cooperative", False),
    Tiling(128, 208, 64, "cooperative", False),
    Tiling(256, 128, 64, "cooperative", False),
)
TRANSPOSING = (
    Tiling(64, 8, 128, "cooperative", True),
    Tiling(64, 32, 128, "cooperative", True),
    Tiling(64, 64, 128, "cooperative", True),
    Tiling(128, 32, 128, "cooperative", False),
    Tiling(128, 96, 64, "cooperative", True),
    Tiling(128, 128, 64, "cooperative", True),
    Tiling(128, 192, 64, "cooperative", True),
    Tiling(128, 208, 64, "cooperative", False),
    Tiling(128, 256, 64, "cooperative", False),
    Tiling(128, 256, 64, "cooperative", True),
)
SPLIT = (
    Tiling(64, 8, 128, "cooperative", True),
    Tiling(64, 32, 128, "cooperative", False),
    Tiling(64, 32, 128, "cooperative", True),
    Tiling(128, 32, 128, "cooperative", True),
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
