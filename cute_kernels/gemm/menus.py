from cute_kernels.gemm.config import Tiling

TILINGS = (
    Tiling(64, 16, 128, swap=True),
    Tiling(64, 64, 128),
    Tiling(128, 128),
    Tiling(128, 192, schedule="pingpong"),
    Tiling(128, 256, schedule="overlapped"),
)
