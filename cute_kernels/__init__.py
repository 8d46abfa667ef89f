"""Fast Hopper and Blackwell kernels for torch tensors, written in the CuTe DSL."""

from cute_kernels import mla, sim
from cute_kernels.conv.api import conv1d, conv2d, conv3d
from cute_kernels.gemm.api import gemm
from cute_kernels.gemm.chained.api import chained_gemm
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.grouped.api import grouped_gemm
from cute_kernels.gemm.preview import gemm_config
from cute_kernels.gemm.scaled import scaled_gemm
from cute_kernels.gemm.traced import trace_activation
from cute_kernels.listing import listings
from cute_kernels.movement.api import gather_rows, permute, scatter_add_rows
from cute_kernels.runtime.launch import Launch
from cute_kernels.sim import simulate

__all__ = [
    "GemmConfig",
    "Launch",
    "Tiling",
    "chained_gemm",
    "conv1d",
    "conv2d",
    "conv3d",
    "gather_rows",
    "gemm",
    "gemm_config",
    "grouped_gemm",
    "listings",
    "mla",
    "permute",
    "scaled_gemm",
    "scatter_add_rows",
    "sim",
    "simulate",
    "trace_activation",
]
