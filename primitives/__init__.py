"""Hopper and Blackwell instructions as checked CuTe DSL functions, one module per instruction family."""

from primitives import cluster, grid, matrix, mbarrier, ring, smem, tensor_map, threads, tma, wgmma
from primitives.view import View

__all__ = ["View", "cluster", "grid", "matrix", "mbarrier", "ring", "smem", "tensor_map", "threads", "tma", "wgmma"]
