"""Slips that are easy to make in a first kernel get a message that says what to do."""

import cutlass
import cutlass.cute as cute
import pytest
import torch

import cute_kernels as ck
from primitives import smem, tensor_map, threads


@cute.kernel
def reverse(values: cute.Tensor, allocated: cutlass.Constexpr):
    if cutlass.const_expr(allocated):
        cutlass.memory.SmemAllocator().allocate(128)
    tile, lane = smem.tensor(smem.dynamic(), cutlass.Float32, 32, 1), threads.lane_index()
    tile[lane] = values[lane]
    threads.sync()
    values[lane] = tile[31 - lane]


@pytest.mark.filterwarnings("error:shared_bytes")
def test_dynamic_shared_memory_without_a_size_works_and_warns(backend):
    values = torch.arange(32.0, device=backend.device)
    with pytest.warns(UserWarning, match=r"shared_bytes is None and reverse uses smem\.dynamic") as caught:
        ck.Launch(reverse, values, False, grid=1, block=32).run()
    assert (values[0], caught[-1].filename) == (31, __file__)
    ck.Launch(reverse, values, False, grid=1, block=32, shared_bytes=128).run()
    ck.Launch(reverse, values, True, grid=1, block=32).run()
    assert values.tolist() == list(range(31, -1, -1))


@cute.kernel
def reads_the_shape(map, out: cute.Tensor):
    out[0] = map.shape[0]


def test_a_maps_shape_stays_on_the_host():
    x = torch.zeros(8, dtype=torch.int32)
    with pytest.raises(TypeError, match="pass them as arguments"):
        ck.Launch(reads_the_shape, tensor_map.tiled(x, (8,)), x, grid=1, block=1).ptx("sm_90a")
    with pytest.raises(TypeError, match="box is 8; pass a tuple"):
        tensor_map.tiled(x, 8)
