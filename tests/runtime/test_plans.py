"""What a cached plan must not be reused for."""

import pytest
import torch
from torch.autograd import forward_ad

import cute_kernels as ck

every_op = pytest.mark.parametrize(
    "op",
    [lambda x: ck.gemm(x, x), lambda x: ck.chained_gemm(x, x, x), lambda x: ck.permute(x, (1, 0))],
    ids=["gemm", "chained_gemm", "permute"],
)


@every_op
def test_a_freed_tensor_is_refused(backend, op):
    x = torch.ones(8, 8, dtype=torch.bfloat16, device=backend.device)
    op(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"shape \(8, 8\) has no memory"):
        op(x)


@every_op
def test_a_tangent_is_refused_and_not_dropped(backend, op):
    x = torch.ones(8, 8, dtype=torch.bfloat16, device=backend.device)
    op(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivatives"):
        op(forward_ad.make_dual(x, x))
