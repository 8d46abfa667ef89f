"""Graphs, streams, large tensors and compute-sanitizer, which only a real GPU has."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels.testing import assert_equal, random_values, small_integers
from tests.gemm.grouped.support import ends, exact, layer
from tests.gemm.support import BF16

pytestmark = pytest.mark.backends(simulated=False)


def products(a, b, offsets, index):
    return (
        ck.grouped_gemm(a, b, offsets),
        ck.grouped_gemm(a, b, offsets, index=index),
        ck.grouped_gemm(a.T, a, offsets),
    )


def test_a_graph_replays_on_new_offsets(backend):
    """The offsets come from the kernel just before, so a launch that did not wait would see the old ones."""
    a, b, offsets, _ = layer([250] * 4, 264, 136, "cuda")
    sizes, index, graph = offsets.diff(prepend=offsets[:1] * 0), torch.randperm(1000).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        offsets = sizes.cumsum(0, dtype=torch.int32)
        results = products(a, b, offsets, index)
    for new in ([1000, 0, 0, 0], [1, 500, 0, 33], [0] * 4):
        sizes.copy_(torch.tensor(new))
        graph.replay()
        expected = exact(a, b, offsets), exact(a, b, offsets, index), exact(a.T, a, offsets)
        for result, value in zip(results, expected, strict=True):
            assert_equal(result, value)


@pytest.mark.parametrize("sizes", [[0, 1, 2000] * 8, [0, 1, 30] * 40])
def test_the_bits_repeat_while_another_stream_copies(backend, sizes):
    a, b = (random_values(shape, BF16, device="cuda") for shape in ((sum(sizes), 328), (len(sizes), 520, 328)))
    arguments = (a, b.mT, ends(sizes, "cuda"), torch.randperm(len(a)).cuda())
    first, noise, side = products(*arguments), torch.empty(2, 1 << 24, device="cuda"), torch.cuda.Stream()
    differences = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(500):
        with torch.cuda.stream(side):
            noise[0].copy_(noise[1])
        differences += sum((again != result).sum() for again, result in zip(products(*arguments), first, strict=True))
    assert all(result.any() for result in first)
    assert differences.item() == 0


def test_a_bank_of_over_four_gibibytes(backend):
    bank, last = torch.zeros(130, 4096, 4096, dtype=BF16, device="cuda"), small_integers((4096, 4096), BF16).cuda()
    bank[-1] = last
    a, offsets = small_integers((136, 4096), BF16, device="cuda"), ends([1] * 129 + [7], "cuda")
    assert_equal(ck.grouped_gemm(a, bank.mT, offsets)[129:], a[129:].double() @ last.double().T)
    del bank
    assert_equal(ck.grouped_gemm(a.T, a, offsets)[-1], a[129:].double().T @ a[129:].double())


def test_rows_of_over_four_gibibytes(backend):
    rows, b = 2**22 + 2, small_integers((2, 512, 512), BF16, device="cuda")
    a, offsets = torch.zeros(rows, 512, dtype=BF16, device="cuda"), ends([rows - 5, 4], "cuda")
    a[-8:] = tail = small_integers((8, 512), BF16, device="cuda")
    expected, index = exact(tail, b, ends([3, 4], "cuda")), torch.arange(rows - 8, rows, device="cuda")
    assert_equal(ck.grouped_gemm(a, b, offsets)[-8:], expected)
    assert_equal(ck.grouped_gemm(a, b, ends([3, 4], "cuda"), index=index), expected)
    assert_equal(ck.grouped_gemm(a.T, a, offsets), exact(tail.T, tail, ends([3, 4], "cuda")))
