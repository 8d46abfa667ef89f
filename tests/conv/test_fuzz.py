"""Random geometry, layouts and routes against torch, exactly, on small integers."""

from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import strategies as st

from cute_kernels.conv import cost
from cute_kernels.testing import Layout, assert_equal
from cute_kernels.testing import strategies as cks
from cute_kernels.testing.fixtures import fuzz
from tests.conv.support import BF16, dense, filled, forced, ours, torchs


@dataclass(frozen=True)
class Call:
    x: Layout
    weight: Layout
    bias: Layout | None
    residual: Layout | None
    geometry: dict

    def check(self, device, dtype=BF16, activation=None):
        layouts = self.x, self.weight, self.bias, self.residual
        x, weight, bias, residual = (each and filled(each, device, dtype, seed) for seed, each in enumerate(layouts))
        result = ours(x, weight, bias, **self.geometry, activation=activation, residual=residual)
        expected = torchs(x, weight, bias, **self.geometry)
        expected = expected.relu() if activation else expected
        assert_equal(result, expected if residual is None else expected + residual)


def any_layout(shape):
    return st.one_of(st.just(dense(shape)), st.just(dense(shape, last=False)), cks.layouts(shape))


@st.composite
def axes(draw, longest, usual):
    """A size, taps, stride, dilation, padding and the outputs that they give."""
    taps = draw(st.sampled_from([3, 1, 2, 3, 5]))
    stride = 1 if usual else draw(st.sampled_from([1, 2, 3, 8, 9]))
    dilation = draw(st.sampled_from([1, 2] if usual else [1, 1, 2, 7]))
    padding = draw(st.sampled_from([1, 0, 2] if usual else [1, 0, 3, 17]))
    reach = (taps - 1) * dilation
    size = max(1, reach - 2 * padding + draw(st.integers(1, longest)))
    return size, taps, stride, dilation, padding, (size + 2 * padding - reach - 1) // stride + 1


@st.composite
def calls(draw, rank, scale, *, fused=False):
    """`scale` is about the most pixels in an image."""
    geometry = draw(st.tuples(*[axes(round(scale ** (1 / rank)), draw(st.booleans()))] * rank))
    sizes, taps, stride, dilation, padding, outputs = zip(*geometry, strict=True)
    widths = st.one_of(*(cks.sizes((8, 64), maximum=scale // 16 + 66, multiple=step) for step in (8, 1)))
    images, channels, filters = draw(st.integers(1, 3)), draw(widths), draw(widths)
    return Call(
        draw(any_layout((images, channels, *sizes))),
        draw(any_layout((filters, channels, *taps))),
        draw(cks.layouts((filters,))),
        draw(any_layout((images, filters, *outputs))) if fused else None,
        {"stride": stride, "padding": padding, "dilation": dilation},
    )


def scale_for(backend):
    return 40 if backend.simulated else 3000


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.backends("sm_90a", sm_count=2)
@fuzz(simulated=2, gpu=100, data=st.data())
def test_the_chosen_route(backend, rank, data):
    data.draw(calls(rank, scale_for(backend))).check(backend.device)


@pytest.mark.backends("sm_90a", "sm_100a", "sm_80", simulated=False)
@fuzz(gpu=60, data=st.data())
def test_float16_with_an_activation_and_a_residual(backend, data):
    call = data.draw(calls(data.draw(st.integers(1, 3)), 600, fused=True))
    replace(call, bias=None).check(backend.device, torch.float16, "relu")


@pytest.mark.parametrize("method", ["im2col", "gather", "patches", "product"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.backends("sm_90a", simulated=False)
@fuzz(gpu=50, data=st.data())
def test_any_route_that_can_take_the_call(backend, rank, method, data):
    def pick(conv, device):
        routes = [route for _, route in cost.estimates(conv, device)]
        return data.draw(st.sampled_from([route for route in routes if route.method == method] or routes))

    with forced(pick):
        data.draw(calls(rank, scale_for(backend))).check(backend.device)
