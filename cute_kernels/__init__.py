"""Fast Hopper and Blackwell kernels for torch tensors, written in the CuTe DSL."""

from cute_kernels.runtime.launch import Launch

__all__ = ["Launch"]
