"""`ck.gather_rows` against torch, through each of its kernels."""

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.movement import copies
from cute_kernels.testing import Guarded, Layout, strategies
from cute_kernels.testing.fixtures import fuzz
from primitives import debug
from tests.movement.support import INTEGERS, as_if_large, check_gather, indices, planning

index_types = st.sampled_from([torch.int64, torch.int32])
counts = strategies.sizes((4, 32), maximum=70)


@pytest.mark.backends("sm_80")
@pytest.mark.parametrize("dtype", INTEGERS)
@fuzz(simulated=10, gpu=15, count=counts, rows=counts, index_dtype=index_types, choices=st.data())
def test_any_layouts(backend, dtype, count, rows, index_dtype, choices):
    row = choices.draw(st.lists(strategies.sizes((8,), maximum=40), max_size=2))
    values = indices(count, rows, backend.device, dtype=index_dtype)
    index = Guarded(choices.draw(strategies.layouts((count,))), index_dtype, device=backend.device, values=values)
    check_gather(choices.draw(strategies.layouts((rows, *row))), index.tensor, dtype)


@pytest.mark.backends("sm_90a", "sm_100a")
@fuzz(
    simulated=15,
    gpu=60,
    count=counts,
    width=strategies.sizes((512, 4096), minimum=256, maximum=1100, multiple=16) | st.sampled_from([4096, 4112, 20000]),
    padding=st.sampled_from([0, 8]),
    index_dtype=index_types,
)
def test_long_aligned_rows(backend, count, width, padding, index_dtype):
    with as_if_large() as kernels:
        index = indices(count, 9, backend.device, dtype=index_dtype)
        check_gather(Layout((9, width), (width + padding, 1)), index, torch.int16)
    assert kernels == {"gather_pieces"}


@pytest.mark.backends("sm_100a", gpu=False)
def test_blackwell_gathers_four_rows_at_a_time(backend):
    with as_if_large(), debug.checks(), ck.simulate("sm_100a") as simulation:
        check_gather((9, 576), indices(50, 9, "cpu"), torch.int16)
    assert "tile::gather4" in simulation.launches[-1].ptx


@pytest.mark.parametrize("width", [3, 512])
def test_only_invalid_indices(backend, width):
    with as_if_large():
        check_gather((5, width), torch.tensor([-1, 5, 2**31 - 1, 2**32] * 9, device=backend.device), torch.int16)


@pytest.mark.parametrize(("shape", "count"), [((0, 512), 5), ((4, 8), 0), ((4, 0), 5)])
def test_empty_tensors(backend, shape, count):
    with as_if_large():
        check_gather(shape, indices(count, shape[0], backend.device), torch.int16)


def test_a_gather_too_large_for_one_launch(backend):
    with planning((copies, "MAX_UNITS", 100)):
        check_gather((9, 7), indices(50, 9, backend.device), torch.int16)
