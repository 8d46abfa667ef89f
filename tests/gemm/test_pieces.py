"""An operand from outside the GEMM, in both TMA kernels."""

from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Int32, Int64

import cute_kernels as ck
from cute_kernels.gemm import architectures
from cute_kernels.gemm.copied_rows import CopiedRows
from cute_kernels.gemm.plan import Planner
from cute_kernels.gemm.problem import Problem
from cute_kernels.runtime.arguments import Address
from cute_kernels.runtime.device import device_of
from cute_kernels.runtime.plans import placeholder_view
from cute_kernels.testing import assert_equal, matmul_reference
from tests.gemm.support import BF16, operands


@dataclass(frozen=True)
class UpsideDown:
    start: cute.Pointer
    rows: Int32
    length: Int32

    @property
    def dtype(self):
        return self.start.dtype

    def row(self, row, batch):
        return cutlass.max(0, self.rows - 1 - row)

    def column(self, k, batch):
        return k

    def chunk(self, row, k):
        return self.start.toint() + 2 * (Int64(row) * self.length + k), Int32(k < self.length) * 16

    def is_whole(self, k):
        return k < self.length


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.backends("sm_90a", "sm_100a", sm_count=2)
def test_copied_rows(backend, swap):
    a, b = operands(150, 136, 264, backend.device)
    tensors = a[None], b.T[None], torch.empty(1, 150, 136, dtype=BF16, device=backend.device)
    views = [placeholder_view(tensor) for tensor in tensors]
    tiling = ck.Tiling(128, 32, 128, architectures.schedules(backend.arch)[0], swap)
    planner = Planner(device_of(a=a), ck.GemmConfig(tiling, (2, 1), stages=2), ())

    def make(view, rows, depth):
        return CopiedRows(UpsideDown(Address(view, 16), *view.shape[1:]), rows, depth)

    planner.add(Problem(*views, make_a=make))
    planner.sequence([view.source for view in views]).run(*tensors)
    assert_equal(tensors[2][0], matmul_reference(a.flip(0), b))
