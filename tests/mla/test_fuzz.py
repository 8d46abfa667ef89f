"""Random calls of each kind. The simulator gets small ones, of the types that the other tests compile."""

import pytest
from hypothesis import strategies as st

from cute_kernels.testing import strategies
from cute_kernels.testing.fixtures import fuzz
from tests.mla.cases import ARCHS, BF16, FP16, Dense, Prefill, SparseDecode

pytestmark = pytest.mark.backends(*ARCHS, sm_count=3)

HEADS = st.integers(1, 128) | st.sampled_from([16, 64, 128, 200])


def _sparse(draw, simulated, requests):
    topk = draw(strategies.sizes((64,), maximum=140 if simulated else 1100))
    lengths = st.tuples(*[st.integers(-1, topk + 1)] * min(requests, 5)).map(lambda few: (few * requests)[:requests])
    return {
        "heads": draw(HEADS),
        "topk": topk,
        "invalid": draw(st.sampled_from([0.0, 0.1, 0.98])),
        "lengths": draw(st.none() | lengths),
        "sink": draw(st.booleans()),
        "seed": draw(st.integers(0, 1000)),
    }


def _form(draw, simulated):
    return (
        {} if simulated else {"width": draw(st.sampled_from([576, 512])), "dtype": draw(st.sampled_from([BF16, FP16]))}
    )


@fuzz(simulated=3, gpu=100, choices=st.data())
def test_sparse_prefill(backend, choices):
    draw, simulated = choices.draw, backend.simulated
    tokens = draw(st.integers(1, 3) if simulated else st.integers(1, 70))
    slots = draw(st.sampled_from([300, 1, 1000]))
    Prefill(tokens, slots=slots, **_sparse(draw, simulated, tokens), **_form(draw, simulated)).check(backend.device)


@fuzz(simulated=2, gpu=100, choices=st.data())
def test_sparse_decode(backend, choices):
    draw, simulated = choices.draw, backend.simulated
    batch, tokens = draw(st.integers(1, 2 if simulated else 35)), draw(st.integers(1, 1 if simulated else 3))
    page_size = draw(st.sampled_from([64, 1, 16, 53, 128]))
    SparseDecode(batch, tokens, page_size=page_size, **_sparse(draw, simulated, batch)).check(backend.device)


@fuzz(simulated=4, gpu=100, choices=st.data())
def test_dense_decode(backend, choices):
    draw, simulated = choices.draw, backend.simulated
    kv_heads, repeats = draw(st.sampled_from([1, 1, 2, 3])), 1 if simulated else draw(st.sampled_from([1, 1, 4, 15]))
    longest = 150 if simulated else 3000 // (kv_heads * repeats) + 64
    lengths = st.lists(strategies.sizes((16, 64), maximum=longest), min_size=1, max_size=3)
    Dense(
        lengths=tuple(draw(lengths)) * repeats,
        tokens=draw(st.integers(1, 2 if simulated else 6)),
        heads=kv_heads * -(-draw(HEADS) // kv_heads),
        page_size=draw(st.sampled_from([64, 16, 32, 48, 128])),
        kv_heads=kv_heads,
        causal=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
        **_form(draw, simulated),
    ).check(backend.device)
