from cute_kernels.gemm.config import GemmConfig, Tiling


def choose(problem, device):
    return GemmConfig(Tiling(128, 128))
