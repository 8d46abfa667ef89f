"""Chosen calls of each kind, on every architecture."""

import pytest

from tests.mla.cases import ARCHS, Dense, Prefill, SparseDecode

CASES = {
    "causal, with an empty request": Dense((100, 0, 200, 1), 2, 16, causal=True),
    "two tiles share small pages": Dense((130, 17), 1, 100, page_size=16),
    "tokens taken in turn": Prefill(33, 3, 40, lengths=(40, 0, 7) * 11, sink=True),
    "lengths and two tiles": Prefill(3, 65, 200, lengths=(0, 190, 65)),
    "fp8 with a sink": SparseDecode(1, 1, 16, 400, sink=True),
    "fp8 shared by two tiles": SparseDecode(2, 1, 128, 150, lengths=(1, 150)),
}


@pytest.mark.backends(*ARCHS, sm_count=4)
@pytest.mark.parametrize("name", CASES)
def test_case(backend, name):
    CASES[name].check(backend.device)
