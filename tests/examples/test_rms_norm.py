"""The second kernel of docs/writing-a-kernel.md, tested as docs/testing.md says."""

import pytest
import torch
from hypothesis import strategies as st

from cute_kernels.testing import Guarded, Reference, assert_close, assert_equal, random_values, strategies
from cute_kernels.testing.fixtures import fuzz
from examples.rms_norm import add_rms_norm


def check(x, residual, weight):
    y, h = add_rms_norm(x, residual, weight)
    assert_equal(h, x.double() + residual.double())
    exact = torch.nn.functional.rms_norm(h.double(), weight.shape, weight.double(), eps=1e-6)
    # A lane adds n / 32 squares in float32, and a few more roundings follow.
    assert_close(y, Reference(exact, (len(weight) / 32 + 16) * 2**-24 * exact.abs()))


@pytest.mark.backends("sm_90a", "sm_100a", global_races=True)
@fuzz(
    simulated=10,
    gpu=200,
    m=strategies.sizes(tiles=(4,), maximum=21),
    n=strategies.sizes(tiles=(256,), maximum=1100, multiple=8),
    dtype=strategies.dtypes(strategies.HALF_TYPES),
    choices=st.data(),
)
def test_any_shape_and_pitch(backend, m, n, dtype, choices):
    def tensor(*shape, seed):
        layout = choices.draw(strategies.layouts(shape, writable=True, align=8, permuted=False))
        return Guarded(layout, dtype, device=backend.device, values=random_values(shape, dtype, seed=seed)).tensor

    check(tensor(m, n, seed=0), tensor(m, n, seed=1), tensor(n, seed=2))


def test_the_widest_rows_and_a_row_of_zeros(backend):
    x, weight = (random_values(shape, torch.bfloat16, device=backend.device) for shape in [(3, 12_800), (12_800,)])
    x[1] = 0
    check(x, x, weight)
    with pytest.raises(ValueError, match="a weight for each column"):
        add_rms_norm(x, x, weight[8:])
