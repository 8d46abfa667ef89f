"""Streams, graphs and large tensors, which need a real GPU."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.testing import assert_equal, random_values, small_integers
from tests.movement.support import BF16, FP32, deterministic, gathered, indices, on_gpu, scattered

pytestmark = on_gpu


def transposition(rows, cols):
    return (rows, cols), BF16, lambda x, index: ck.permute(x, (1, 0)), lambda x, index: x.T


def scatter(rows, cols, dtype):
    def reference(x, index):
        return scattered(torch.zeros_like(x), index, x)

    return (rows, cols), dtype, lambda x, index: ck.scatter_add_rows(torch.zeros_like(x), index, x), reference


WAYS = {
    "direct": transposition(100, 100),
    "tma": transposition(2000, 1000),
    "staged": transposition(2001, 999),
    "direct gather": ((5000, 77), BF16, ck.gather_rows, gathered),
    "bulk gather": ((25000, 576), BF16, ck.gather_rows, gathered),
    "atomic": scatter(5000, 64, FP32),
    "bulk": scatter(10000, 64, FP32),
    "binned": scatter(5000, 64, BF16),
    "pooled": scatter(20000, 16, BF16),
    "sparing": scatter(40000, 128, BF16),
    "scanned": scatter(20, 1024, BF16),
    "sorted": scatter(17000, 1024, BF16),
}
every_way = pytest.mark.parametrize(("shape", "dtype", "ours", "reference"), WAYS.values(), ids=WAYS)


def inputs(shape, dtype, seed=0, fill=small_integers):
    return fill(shape, dtype, device="cuda", seed=seed), indices(shape[0], shape[0], "cuda", skewed=True, seed=seed)


@every_way
def test_the_bits_repeat_while_another_stream_copies(shape, dtype, ours, reference):
    x, index = inputs(shape, dtype, fill=random_values)
    noise, side = torch.empty(2, 1 << 22, device="cuda"), torch.cuda.Stream()
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    with deterministic():
        first = ours(x, index)
        for _ in range(500):
            with torch.cuda.stream(side):
                noise[0].copy_(noise[1])
            differences += (ours(x, index) != first).sum()
    torch.cuda.synchronize()
    assert first.any()
    assert differences.item() == 0


@every_way
def test_the_launch_follows_the_current_stream(shape, dtype, ours, reference):
    x, index = inputs(shape, dtype)
    late = torch.zeros_like(x)
    ours(late, index)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        late.copy_(x)
        assert_equal(ours(late, index), reference(x, index))


@every_way
def test_a_graph_replays_on_new_values_and_indices(shape, dtype, ours, reference):
    """The first call with this shape, and so its planning, happens during the capture."""
    shape = (shape[0] - 8, shape[1])
    (x, index), graph = inputs(shape, dtype), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ours(x, index)
    for seed in (5, 6):
        for old, new in zip((x, index), inputs(shape, dtype, seed), strict=True):
            old.copy_(new)
        graph.replay()
        assert_equal(result, reference(x, index))


@pytest.mark.parametrize("shape", [(100, 100), (25000, 576), (2001, 999)])
def test_a_dependent_launch_waits_for_the_one_before(shape):
    """Each step rolls the rows of the one before, whose memory the one after reuses."""
    x, graph = small_integers(shape, BF16, device="cuda"), torch.cuda.CUDAGraph()
    index, total = torch.arange(len(x), device="cuda").roll(1), torch.zeros_like(x)
    with torch.cuda.graph(graph):
        y = x
        for _ in range(50):
            y = ck.gather_rows(ck.permute(ck.permute(y, (1, 0)), (1, 0)), index)
            ck.scatter_add_rows(total, index, y)
    graph.replay()
    assert_equal(total, sum(x.float().roll(step, 0) for step in range(50)))


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    x = torch.empty(4194306, 512, dtype=BF16, device="cuda").random_(-3, 4)
    for rows in (x, x[2:], x[:, 1:]):
        assert torch.equal(ck.permute(rows, (1, 0))[:, -1000:], rows[-1000:].T)
    backwards = torch.arange(len(x), device="cuda").flip(0)
    for rows in (x[:, 1:], x):
        flipped = ck.gather_rows(rows, backwards)
        assert torch.equal(flipped[-1000:], rows[:1000].flip(0))
        assert torch.equal(flipped[:1000], rows[-1000:].flip(0))
    ck.scatter_add_rows(flipped, backwards, x)
    assert torch.equal(flipped[-1000:], 2 * x[:1000].flip(0))
    assert torch.equal(flipped[:1000], 2 * x[-1000:].flip(0))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_way
def test_tensors_on_a_device_that_is_not_current(shape, dtype, ours, reference):
    x, index = (tensor.to("cuda:1") for tensor in inputs(shape, dtype))
    result = ours(x, index)
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    assert_equal(result, reference(x, index))
