"""`ck.gemm` on DTensors, with two gloo ranks in the simulator."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import cute_kernels as ck
from cute_kernels.testing import activated_reference, assert_close, assert_equal, matmul_reference, small_integers
from tests.gemm.support import BF16

WHOLE = Replicate()
# The placements of a [2, 9, 16] and b [16, 16], the activation, and the placement of the result.
CASES = [
    (Shard(0), WHOLE, None, Shard(0)),
    (Shard(1), Shard(1), "relu", Shard(1)),
    (WHOLE, Shard(1), "relu", Shard(2)),
    (Shard(2), Shard(0), None, Partial()),
    (Shard(2), Shard(0), "relu", WHOLE),
]


def check(mesh, left, right, name, placement):
    shapes = [(2, 9, 16), (16, 16), (16,), (2, 9, 16), (2, 9, 16)]
    *tensors, gradient = (small_integers(shape, BF16, seed=i).sign() for i, shape in enumerate(shapes))
    placed = zip(tensors, (left, right, WHOLE, WHOLE), strict=True)
    ours = [distribute_tensor(tensor, mesh, [where]).requires_grad_() for tensor, where in placed]
    a, b, bias, residual = exact = [tensor.double().requires_grad_() for tensor in tensors]
    result = ck.gemm(*ours[:2], bias=ours[2], activation=name, residual=ours[3])
    assert result.placements == (placement,)
    whole, sums = result.full_tensor(), a @ b + bias
    expected = (sums.relu() if name else sums) + residual
    assert_equal(whole, expected)
    whole.backward(gradient)
    expected.backward(gradient.double())
    for leaf, other in zip(ours, exact, strict=True):
        assert_equal(leaf.grad.full_tensor(), other.grad)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    with ck.simulate("sm_90a"):
        for case in CASES:
            check(mesh, *case)
        a, b = (small_integers((16, 16), BF16, seed=seed) / 4 for seed in (1, 2))
        left, right = distribute_tensor(a, mesh, [WHOLE]), distribute_tensor(b, mesh, [Shard(1)])
        gated = ck.gemm(left, right, activation="swiglu")
        assert_close(gated.full_tensor(), activated_reference(matmul_reference(a, b), "swiglu"))
        with pytest.raises(TypeError, match="b is a Tensor outside the mesh of a"):
            ck.gemm(left, b)
    dist.destroy_process_group()


@pytest.mark.simulated
def test_each_rule_with_its_gradients(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
