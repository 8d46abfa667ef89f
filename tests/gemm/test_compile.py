"""`ck.gemm` under torch.compile."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm import architectures
from cute_kernels.testing import assert_equal, matmul_reference, small_integers
from tests.gemm.support import ARCHS, BF16, FP32, operands

pytestmark = pytest.mark.backends(*ARCHS)


def compiled(function, backend):
    torch.compiler.reset()
    return torch.compile(
        function, fullgraph=True, dynamic=True, backend="aot_eager" if backend.simulated else "inductor"
    )


def test_one_graph_serves_every_size(backend):
    layer = compiled(lambda a, b, bias: ck.gemm(a, b, bias=bias, out_dtype=FP32) * 2, backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for m, n, k in [(24, 40, 64), (70, 16, 72)]:
            (a, b), bias = operands(m, n, k, backend.device), small_integers((n,), BF16, device=backend.device)
            assert_equal(layer(a, b, bias), matmul_reference(a, b).plus(bias).times(2))


def test_out_and_config(backend):
    config = ck.GemmConfig(ck.Tiling(128, 128, schedule=architectures.schedules(backend.arch)[0]), global_split=2)
    (a, b), buffer = operands(24, 40, 128, backend.device), torch.zeros(24, 48, dtype=BF16, device=backend.device)
    compiled(lambda a, b, buffer: ck.gemm(a, b, out=buffer[:, 8:], config=config), backend)(a, b, buffer)
    assert_equal(buffer, torch.nn.functional.pad(matmul_reference(a, b).value, (8, 0)))


def test_the_operators_pass_opcheck(backend):
    a, b = operands(24, 40, 64, backend.device)
    torch.library.opcheck(torch.ops.cute_kernels.gemm, (a[None], b, None, None, None, FP32, None))
    torch.library.opcheck(torch.ops.cute_kernels.gemm_into, (a, b, b[0], None, None, a.new_zeros(24, 40), None, None))


def test_a_needed_gradient_is_refused(backend):
    a, b = operands(8, 8, 8, backend.device)
    with pytest.raises(Exception, match="requires a gradient"):
        compiled(ck.gemm, backend)(a.requires_grad_(), b, out=a.new_zeros(8, 8))
