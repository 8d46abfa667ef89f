"""torch.compile and autocast."""

import pytest
import torch

from cute_kernels.conv.api import _autocast, conv2d
from cute_kernels.testing import assert_equal
from tests.conv.support import operands, torchs
from tests.gemm.test_compile import compiled

pytestmark = pytest.mark.backends("sm_90a", sm_count=2)


def test_one_graph_serves_all_sizes(backend):
    function = compiled(lambda x, weight, bias: conv2d(x, weight, bias, padding="same") * 2, backend)
    for shape in [(2, 64, 5, 6), (4, 64, 7, 9)]:
        x, weight, bias = (tensor.clone() for tensor in operands(shape, 8, (3, 3), backend.device))
        with torch._dynamo.config.patch(error_on_recompile=True):
            result = function(x, weight, bias)
        assert result.is_contiguous(memory_format=torch.channels_last)
        assert_equal(result, 2 * torchs(x, weight, bias, padding="same"))


def test_a_gradient_is_refused_under_torch_compile(backend):
    x, weight, _ = operands((2, 64, 5, 6), 8, (3, 3), backend.device)
    with pytest.raises(Exception, match="has no backward pass"):
        compiled(conv2d, backend)(x, weight.requires_grad_())


def test_the_function_itself_compiles(backend):
    x, weight, bias = operands((2, 64, 5, 6), 8, (3, 3), backend.device)
    assert_equal(compiled(conv2d, backend)(x, weight, bias, 2, (1, 0)), torchs(x, weight, bias, 2, (1, 0)))


def test_autocast(backend):
    x, weight, bias = operands((2, 64, 5, 6), 8, (3, 3), backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        result = conv2d(x.float(), weight.float(), bias)
    assert result.dtype == torch.bfloat16
    assert result.is_contiguous(memory_format=torch.channels_last)
    assert_equal(result, torchs(x, weight, bias))


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("shape", [(2, 1, 5, 6), (8, 4, 1, 1)])
def test_autocast_keeps_a_layout_with_sizes_of_1(backend, shape, layout):
    x = torch.ones(shape, device=backend.device).clone(memory_format=layout)
    with torch.autocast(backend.device.type, torch.bfloat16):
        cast = _autocast(x, 2)
    assert (cast.dtype, cast.stride()) == (torch.bfloat16, x.stride())


def test_opcheck(backend):
    x, weight, bias = operands((2, 64, 5, 6), 8, (3, 3), backend.device)
    arguments = (x.clone(), weight.clone(), bias.clone(), [2, 1], [1, 0], [1, 1], None, None)
    results = torch.library.opcheck(torch.ops.cute_kernels.convolution, arguments)
    assert set(results.values()) == {"SUCCESS"}
