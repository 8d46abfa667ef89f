"""Streams, graphs, large tensors and ResNet-50, which need a real GPU."""

import runpy
from pathlib import Path

import pytest
import torch

from cute_kernels.conv import cost
from cute_kernels.conv.api import conv2d
from cute_kernels.testing import assert_equal, random_values
from tests.conv.support import BF16, check, forced, operands, torchs
from tests.gemm.support import needs_gpu

pytestmark = needs_gpu

every_method = pytest.mark.parametrize("method", ["im2col", "gather", "patches", "product"])


def by(method):
    return forced(lambda conv, device: next(r for _, r in cost.estimates(conv, device) if r.method == method))


@every_method
@pytest.mark.parametrize("channels", [64, 136])
def test_the_bits_repeat_while_another_stream_copies(method, channels):
    x, weight, bias = operands((24, channels, 45, 50), channels, (3, 3), "cuda")
    noise, side = torch.empty(2, 1 << 22, device="cuda"), torch.cuda.Stream()
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    with by(method):
        check(x, weight, bias, padding=1)
        x.copy_(random_values(x.shape, BF16))
        first = conv2d(x, weight, bias, padding=1)
        for _ in range(500):
            with torch.cuda.stream(side):
                noise[0].copy_(noise[1])
            differences += (conv2d(x, weight, bias, padding=1) != first).sum()
    torch.cuda.synchronize()
    assert differences.item() == 0


@every_method
def test_a_graph_of_dependent_layers_replays_on_new_values(method):
    """Each layer shifts the result of the one before by a column, and its memory is reused by the one after."""
    (x, weight, _), graph = operands((16, 64, 40, 48), 64, (3, 3), "cuda"), torch.cuda.CUDAGraph()
    weight.zero_()[:, :, 1, 0] = torch.eye(64)
    with by(method), torch.cuda.graph(graph):
        y = x
        for _ in range(20):
            y = conv2d(y, weight, padding=1)
    for seed in (5, 6):
        x.copy_(random_values(x.shape, BF16, seed=seed))
        graph.replay()
        assert torch.equal(y[..., 20:], x[..., :-20])


@every_method
def test_offsets_beyond_32_bits(method):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    _, weight, bias = operands((1, 64, 1, 1), 64, (1, 2), "cuda")
    x = torch.empty(2050, 128, 129, 64, dtype=BF16, device="cuda").random_(-3, 4).movedim(-1, 1)
    with by(method):
        assert_equal(conv2d(x, weight, bias)[-2:], torchs(x[-2:], weight, bias))


def test_resnet50(capsys):
    pytest.importorskip("torchvision")
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resnet50.py"))["main"](batch=8)
    assert "ours: " in capsys.readouterr().out
