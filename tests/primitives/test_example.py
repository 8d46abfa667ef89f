"""The GEMM that docs/writing-a-kernel.md shows."""

from pathlib import Path

import pytest
import torch

from cute_kernels.testing import assert_close, matmul_reference, random_values, strategies
from cute_kernels.testing.fixtures import fuzz
from examples import hopper_gemm


def check(backend, m, n, k):
    a, b = (random_values((rows, k), torch.bfloat16, device=backend.device, seed=i) for i, rows in enumerate((m, n)))
    assert_close(hopper_gemm.gemm(a, b), matmul_reference(a, b.T))


@fuzz(simulated=3, m=strategies.sizes(), n=strategies.sizes(multiple=8), k=strategies.sizes(multiple=8))
def test_ragged_shapes(backend, m, n, k):
    check(backend, m, n, k)


@pytest.mark.backends(sm_count=2)
def test_several_tiles_a_block(backend):
    check(backend, *((300, 264, 328) if backend.simulated else (4096, 4096, 4096)))


def test_it_is_short_and_the_manual_shows_all_of_it():
    source = Path(hopper_gemm.__file__).read_text()
    assert len(source.splitlines()) <= 80
    assert source in (Path(__file__).parents[2] / "docs" / "writing-a-kernel.md").read_text()
