"""Streams, graphs, large tensors and FlashMLA itself, which need a real GPU."""

import pytest
import torch

from cute_kernels.bench import mla_cases
from cute_kernels.testing import assert_close
from tests.mla.cases import BF16, Dense, Prefill, SparseDecode
from tests.movement.support import on_gpu

pytestmark = on_gpu

CASES = {
    "dense": Dense((3000, 1, 0, 777) * 4, 1, 16),
    "dense, shared": Dense((3000, 1, 0, 777) * 4, 2, 128, causal=True),
    "prefill": Prefill(1100, 20, 130, lengths=(130, 0, 64, 5) * 275),
    "prefill, two tiles": Prefill(600, 128, 200),
    "fp8": SparseDecode(16, 2, 64, 1000, lengths=(1000, 1, 0, 500) * 4),
    "fp8, shared": SparseDecode(16, 2, 128, 1000, lengths=(1000, 1, 0, 500) * 4),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def differences(results, others):
    return sum((result != other).sum() for result, other in zip(results, others, strict=True))


@every_case
def test_the_bits_repeat_while_another_stream_copies(case):
    arguments, noise, side = case.on("cuda"), torch.empty(2, 1 << 22, device="cuda"), torch.cuda.Stream()
    first, count = case.check("cuda", arguments), 0
    for _ in range(500):
        with torch.cuda.stream(side):
            noise[0].copy_(noise[1])
        count += differences(case.run(**arguments), first)
    torch.cuda.synchronize()
    assert count == 0


def test_requests_without_work_among_long_ones():
    arguments = Dense((8192,), 1, 128).on("cuda")
    arguments["q"], arguments["block_table"] = (
        arguments["q"].repeat(512, 1, 1, 1),
        arguments["block_table"].repeat(512, 1),
    )
    arguments["cache_seqlens"] = torch.tensor([0, 1, 8192], dtype=torch.int32, device="cuda").repeat(171)[:512]
    first = Dense.run(**arguments)
    assert sum(differences(Dense.run(**arguments), first) for _ in range(200)) == 0
    last = {name: x[-3:] if name not in ("k_cache", "causal") else x for name, x in arguments.items()}
    for result, expected in zip(first, Dense.reference(**last), strict=True):
        assert_close(result[-3:], expected)


@every_case
def test_a_replayed_graph_follows_new_queries_and_lengths(case):
    arguments, graph = case.on("cuda"), torch.cuda.CUDAGraph()
    case.run(**arguments)
    with torch.cuda.graph(graph):
        results = case.run(**arguments)
    for _ in range(3):
        arguments["q"].neg_()
        if (lengths := arguments.get("cache_seqlens", arguments.get("topk_length"))) is not None:
            lengths[: len(lengths) // 2] //= 3
        graph.replay()
        assert differences(results, case.check("cuda", arguments)) == 0


def test_two_streams_at_once():
    calls = [(case, case.on("cuda"), torch.cuda.Stream()) for case in (CASES["dense"], CASES["fp8, shared"])]
    expected, results = [case.run(**arguments) for case, arguments, _ in calls], []
    torch.cuda.synchronize()
    for case, arguments, stream in calls * 20:
        with torch.cuda.stream(stream):
            results.append(case.run(**arguments))
    torch.cuda.synchronize()
    assert sum(map(differences, results, expected * 20)) == 0


@pytest.mark.parametrize("case", [Dense((200, 64), 1, 16), Prefill(3, 16, 99), SparseDecode(2, 1, 16, 99)], ids=str)
def test_the_end_of_a_cache_of_over_8_gigabytes(case):
    arguments = case.on("cuda")
    expected = case.check("cuda", arguments)
    name, entries = ("kv" if "kv" in arguments else "k_cache"), ("indices" if "indices" in arguments else "block_table")
    small, table = arguments[name], arguments[entries]
    skipped = 9 * 10**9 // small[0].nbytes
    cache = small.new_empty(skipped + len(small), *small.shape[1:])
    cache[skipped:] = small
    step = small.shape[1] if entries == "indices" else 1
    moved = torch.where((table >= 0) & (table < len(small) * step), table + skipped * step, -1)
    assert differences(case.run(**arguments | {name: cache, entries: moved}), expected) == 0


@pytest.mark.parametrize(
    "case",
    [
        mla_cases.PrefillCase(600, 4096, 128, 256),
        mla_cases.DenseCase(32, 2, 128, 3000, ragged=True),
        mla_cases.SparseDecodeCase(32, 2, 64, 2048),
    ],
    ids=lambda case: case.name,
)
def test_flashmla_agrees(case):
    pytest.importorskip("flash_mla")
    inputs = case.inputs()[0]
    for ours, theirs in zip(case.ours(*inputs), case.peer("flashmla")(*inputs), strict=True):
        tolerance = {"rtol": 2**-6, "atol": 2e-3} if ours.dtype == BF16 else {"rtol": 1e-5, "atol": 1e-5}
        torch.testing.assert_close(ours, theirs, **tolerance)
