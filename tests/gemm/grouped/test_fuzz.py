"""Drawn groups, shapes and layouts against a loop over the groups."""

import itertools

import pytest
import torch
from hypothesis import strategies as st

from cute_kernels.testing import strategies as cks
from cute_kernels.testing.fixtures import fuzz
from tests.gemm.grouped.support import ARCHS, Product, scale_shapes
from tests.gemm.support import BF16, E4M3, E5M2, FP16, FP32, views


@st.composite
def offsets(draw, largest, most):
    """The ends of some groups and the rows in all. A few are out of order or outside, and some rows are left over."""
    size = st.one_of(st.integers(0, 9), cks.sizes((16, 64, 160), minimum=0, maximum=largest))
    ends = list(itertools.accumulate(draw(st.lists(size, min_size=1, max_size=most))))
    rows = ends[-1] + draw(st.sampled_from([0, 0, 1, 70]))
    if draw(st.integers(0, 4)) == 4:
        ends[draw(st.integers(0, len(ends) - 1))] = draw(st.sampled_from([-1, 0, rows // 2, rows + 1, 2**31 - 1]))
    return tuple(ends), rows


@st.composite
def groups_of_rows(draw, *, largest, most, major, multiple=1, gathered=False, bias=False, scales=None, **options):
    (ends, rows), index = draw(offsets(largest, most)), None
    n, k = draw(cks.sizes(maximum=largest, multiple=multiple)), draw(cks.sizes(minimum=0, maximum=largest))
    if gathered:
        count, rows = rows, draw(cks.sizes(minimum=0, maximum=largest))
        generator = torch.Generator().manual_seed(draw(cks.seeds()))
        index = tuple(torch.randint(-1, rows + 1, (count,), generator=generator).tolist())
    a, b = draw(views((rows, k))), draw(views((len(ends), k, n), major))
    if scales:
        layouts = tuple(draw(views(shape)) for shape in scale_shapes(scales, rows, len(ends), n, k))
        options |= {"scales": layouts, "dtype": options.get("dtype", E4M3)}
    return Product(a, b, ends, index, draw(views((len(ends), n))) if bias else None, **options)


@st.composite
def groups_along_k(draw, *, largest, most, multiple=1, **options):
    ends, terms = draw(offsets(largest, most))
    m, n = draw(cks.sizes(maximum=largest)), draw(cks.sizes(maximum=largest, multiple=multiple))
    return Product(draw(views((m, terms))), draw(views((terms, n))), ends, **options)


def limits(backend):
    return {"largest": 72, "most": 4} if backend.simulated else {"largest": 520, "most": 40}


@pytest.mark.backends(*ARCHS, sm_count=2)
@fuzz(simulated=5, gpu=300, data=st.data())
def test_groups_of_rows(backend, data):
    data.draw(groups_of_rows(**limits(backend), major="t", multiple=8)).check(backend.device)


@pytest.mark.backends(*ARCHS, sm_count=2)
@fuzz(simulated=4, gpu=200, data=st.data())
def test_groups_along_k(backend, data):
    data.draw(groups_along_k(**limits(backend), multiple=8)).check(backend.device)


@pytest.mark.backends(simulated=False)
@pytest.mark.parametrize(
    "options",
    [
        {"major": "n", "dtype": FP16, "out_dtype": FP32, "bias": True},
        {"major": None, "index_dtype": torch.int64, "gathered": True},
        {"major": "t", "multiple": 2, "activation": "swiglu", "gathered": True},
        {"major": "n", "multiple": 16, "activation": "geglu", "bias": True},
        {"major": "t", "multiple": 8, "activation": "gelu", "bias": True, "out_dtype": FP16},
        {"major": None, "multiple": 8, "scales": "block"},
        {"major": "t", "multiple": 8, "scales": "row", "dtype": E5M2, "bias": True},
        {"major": "t", "multiple": 16, "scales": "block", "activation": "swiglu", "gathered": True},
    ],
    ids=["bias", "gathered", "gathered swiglu", "geglu", "gelu", "block scales", "row scales", "fp8 experts"],
)
@fuzz(gpu=100, data=st.data())
def test_groups_of_rows_with_options(backend, options, data):
    data.draw(groups_of_rows(**limits(backend), **options)).check(backend.device)


@pytest.mark.backends(simulated=False)
@pytest.mark.parametrize(("dtype", "out_dtype"), [(FP16, FP32), (BF16, BF16)])
@fuzz(gpu=100, data=st.data())
def test_groups_along_k_of_any_width(backend, dtype, out_dtype, data):
    data.draw(groups_along_k(**limits(backend), dtype=dtype, out_dtype=out_dtype)).check(backend.device)
