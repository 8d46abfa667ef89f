"""Rows without keys, junk in tables and unused slots, and tensors in any layout."""

from dataclasses import replace

import pytest
import torch

from cute_kernels.testing import Guarded, Layout
from tests.mla.cases import ARCHS, Dense, Prefill, SparseDecode

pytestmark = pytest.mark.backends(*ARCHS, sm_count=2)

DENSE, PREFILL, DECODE = Dense((70, 5), 2, 3), Prefill(2, 3, 20, 30, sink=True), SparseDecode(2, 1, 3, 20, 2, 16)


def assert_same(results, others):
    for result, other in zip(results, others, strict=True):
        assert torch.equal(result, other)


def test_what_follows_the_last_key_changes_no_bit(backend):
    first, *others = (Dense((1, 33, 65), 1, 4, padding=x).check(backend.device) for x in (0.0, torch.nan, torch.inf))
    for results in others:
        assert_same(results, first)


WITHOUT_KEYS = {
    "no pages": Dense((0, 0), 1, 2),
    "all indices invalid": Prefill(1, 2, 100, invalid=1.0, sink=True),
    "no keys": Prefill(1, 2, 5, slots=0),
    "a top-k of 0": Prefill(1, 2, 0),
    "an empty fp8 cache": SparseDecode(1, 1, 2, 5, pages=0),
}


@pytest.mark.parametrize("name", WITHOUT_KEYS)
def test_rows_without_keys(backend, name):
    out, *max_logits, lse = WITHOUT_KEYS[name].check(backend.device)
    assert not out.any()
    assert (lse == torch.inf).all()
    assert all((peaks == -torch.inf).all() for peaks in max_logits)


@pytest.mark.parametrize(
    "case", [Dense((), 1, 2), Dense((3,), 0, 2), Prefill(0, 2, 5), Prefill(2, 0, 5), SparseDecode(0, 1, 2, 5)], ids=str
)
def test_no_queries(backend, case):
    assert case.check(backend.device)[0].numel() == 0


def test_bad_pages_and_lengths_are_ignored(backend):
    case = Dense((48, 32, 16), 2, 3, page_size=16, causal=True)
    arguments = case.on(backend.device)
    arguments["block_table"][0, 1] = len(arguments["k_cache"])
    arguments["cache_seqlens"][1:] = torch.tensor([2**31 - 1, -(2**31)])
    case.check(backend.device, arguments)


def test_an_attended_nan_reaches_its_own_rows_only(backend):
    arguments = replace(DECODE, invalid=0.0).on(backend.device)
    arguments["indices"] = torch.arange(8, dtype=torch.int32, device=backend.device).view(2, 1, 4)
    arguments["k_cache"].zero_()[0, 5, 0, 300] = 0x7F
    out, _ = DECODE.run(**arguments)
    assert not out[0].any()
    assert out[1].isnan().all()


def test_scores_far_from_zero(backend):
    case = replace(PREFILL, topk=200, slots=200, lengths=(200, 10))
    arguments = case.on(backend.device)
    arguments["q"][0, :, -1], arguments["q"][1, :, -1], arguments["kv"][..., -1] = 100, -100, 100
    case.check(backend.device, arguments)


def test_scores_that_keep_rising(backend):
    """Each block of keys scores far above the one before, or a little above it, so the peak must follow or may lag."""
    case = Dense((250, 250), 1, 3)
    arguments = case.on(backend.device)
    pages = arguments["block_table"][:, :4].long()
    arguments["k_cache"][pages, :, :, -1] = torch.arange(4.0, device=backend.device).view(4, 1, 1).bfloat16()
    arguments["q"][0, ..., -1], arguments["q"][1, ..., -1] = 2400, 48
    case.check(backend.device, arguments)


def _padded(shape):
    """Reversed dimensions and padded rows, which are read in place."""
    return Layout.dense(shape, (*reversed(range(len(shape) - 1)), len(shape) - 1), pitch=80)


def _scattered(shape):
    """Every second element, off any alignment."""
    return Layout(tuple(shape), tuple(2 * stride for stride in Layout.dense(shape).strides), 1)


@pytest.mark.parametrize("case", [DENSE, PREFILL, DECODE], ids=lambda case: type(case).__name__)
def test_views_give_the_same_bits(backend, case):
    arguments = case.on(backend.device)
    expected = case.check(backend.device, arguments)
    for layout in (_padded, _scattered):
        guarded = {
            name: Guarded(layout(x.shape), x.dtype, device=backend.device, values=x)
            for name, x in arguments.items()
            if isinstance(x, torch.Tensor)
        }
        assert_same(case.run(**arguments | {name: view.tensor for name, view in guarded.items()}), expected)
        for view in guarded.values():
            view.check()


def test_expanded_tensors(backend):
    arguments = PREFILL.on(backend.device)
    PREFILL.check(
        backend.device, arguments | {name: arguments[name][:1].expand(2, -1, -1) for name in ("q", "indices")}
    )


def test_int64_indices_are_not_cut_short(backend):
    case = replace(PREFILL, lengths=(20, 7))
    arguments = case.on(backend.device)
    arguments["indices"], arguments["topk_length"] = arguments["indices"].long(), arguments["topk_length"].long()
    arguments["indices"][:, :, ::3] += 2**32
    arguments["topk_length"][0] = 2**32
    case.check(backend.device, arguments)
