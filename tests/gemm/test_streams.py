"""Streams, graphs, threads and devices, which only a real GPU has."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cute_kernels as ck
from cute_kernels.testing import assert_equal, matmul_reference, random_values, small_integers
from tests.gemm.support import BF16, needs_gpu, operands

pytestmark = needs_gpu

WAYS = {
    "default": (1000, 1000, 1000, None),
    "repacked": (301, 203, 1001, None),
    "overlapped": (3000, 3000, 320, ck.GemmConfig(ck.Tiling(128, 256, schedule="overlapped"), (2, 1))),
    "pingpong": (3000, 3000, 320, ck.GemmConfig(ck.Tiling(128, 128, schedule="pingpong"), (1, 2))),
    "cluster split": (16, 2048, 4096, ck.GemmConfig(ck.Tiling(64, 16, 128, swap=True), cluster_split=4)),
    "global split": (256, 256, 16384, ck.GemmConfig(ck.Tiling(128, 128), cluster_split=2, global_split=8)),
    "mma.sync": (3000, 3000, 328, ck.GemmConfig(ck.Tiling(256, 128, 32, "multistage"))),
}
if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
    WAYS = {name: WAYS[name] for name in ("default", "repacked", "mma.sync")}
every_way = pytest.mark.parametrize(("m", "n", "k", "config"), WAYS.values(), ids=WAYS)


@every_way
def test_the_bits_repeat_while_another_stream_copies(m, n, k, config):
    a, b = operands(m, n, k, "cuda", random_values)
    first, noise, side = ck.gemm(a, b, config=config), torch.empty(2, 1 << 24, device="cuda"), torch.cuda.Stream()
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(500):
        with torch.cuda.stream(side):
            noise[0].copy_(noise[1])
        differences += (ck.gemm(a, b, config=config) != first).sum()
    torch.cuda.synchronize()
    assert first.any()
    assert differences.item() == 0


@every_way
def test_the_launch_follows_the_current_stream(m, n, k, config):
    a, b = operands(m, n, k, "cuda")
    late = torch.zeros_like(a)
    ck.gemm(late, b, config=config)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        late.copy_(a)
        assert_equal(ck.gemm(late, b, config=config), matmul_reference(a, b))


@every_way
def test_a_graph_replays_on_new_values(m, n, k, config):
    """The first call, with its planning and loading, happens during the capture."""
    (a, b), graph = operands(m + 8, n, k, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ck.gemm(a, b, config=config)
    for seed in (5, 6):
        a.copy_(small_integers(a.shape, BF16, seed=seed))
        graph.replay()
        assert_equal(out, matmul_reference(a, b))


@pytest.mark.parametrize("config", list(dict.fromkeys(way[3] for way in WAYS.values())))
def test_a_dependent_launch_waits_for_the_product_before_it(config):
    """Each product permutes the columns of the one before, whose memory the one after reuses."""
    x = small_integers((384, 1024), BF16, device="cuda")
    shift, graph = torch.eye(1024, dtype=BF16, device="cuda").roll(1, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x
        for _ in range(200):
            y = ck.gemm(y, shift, config=config)
    graph.replay()
    assert_equal(y, x.roll(200, 1))


def test_threads_on_their_own_streams():
    def work(way):
        m, n, k, config = way
        with torch.cuda.stream(torch.cuda.Stream()):
            a, b = operands(m + 16, n, k, "cuda")
            results = [ck.gemm(a, b, config=config) for _ in range(20)]
            for result in results:
                assert_equal(result, matmul_reference(a, b))

    with ThreadPoolExecutor(len(WAYS)) as pool:
        list(pool.map(work, WAYS.values()))


def test_a_thread_whose_first_gpu_work_is_a_planned_product():
    (a, b), out = operands(64, 64, 64, "cuda"), torch.empty(64, 64, dtype=BF16, device="cuda")
    for _ in range(2):
        ck.gemm(a, b, out=out).zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ck.gemm, a, b, out=out).result()
    assert_equal(out, matmul_reference(a, b))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    a, b = operands(200, 200, 200, "cuda:1")
    result = ck.gemm(a, b)
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    assert_equal(result, matmul_reference(a, b))


def test_mixed_devices_are_refused():
    a, b = operands(8, 8, 8, "cuda")
    with pytest.raises(ValueError, match="b is on cpu but a is on cuda:0"):
        ck.gemm(a, b.cpu())
