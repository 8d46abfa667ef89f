import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cute_kernels.testing import Guarded, Layout, assert_equal, random_values, small_integers, strategies

views = st.lists(st.integers(0, 9), min_size=1, max_size=4).flatmap(strategies.layouts)
quick = settings(max_examples=60, deadline=None, derandomize=True)


@quick
@given(views, strategies.dtypes())
def test_a_guarded_view_has_its_layout_and_values(layout, dtype):
    values = small_integers(layout.shape, dtype)
    guarded = Guarded(layout, dtype, values=values)
    assert guarded.tensor.stride() == layout.strides
    assert not values.numel() or guarded.tensor.data_ptr() % 256 == layout.offset * dtype.itemsize
    distinct = tuple(slice(None if stride else 1) for stride in layout.strides)
    assert_equal(guarded.tensor, values[distinct].expand(layout.shape))
    guarded.check()


@pytest.mark.parametrize("element", [-1, 3, 7, 11])
def test_a_write_before_between_or_after_the_rows_is_found(element):
    guarded = Guarded(Layout((2, 3), (8, 1), offset=1), torch.bfloat16)
    assert guarded.tensor.isnan().all()
    guarded.tensor.as_strided((1,), (1,), guarded.tensor.storage_offset() + element).zero_()
    with pytest.raises(AssertionError, match=f"2 bytes outside .* element {element} "):
        guarded.check()


def test_dense_layouts_follow_the_order_and_pitch():
    assert Layout.dense((3, 5)).strides == (5, 1)
    assert Layout.dense((3, 5), (1, 0), pitch=8).strides == (1, 8)


@pytest.mark.parametrize("fill", [small_integers, random_values])
@pytest.mark.parametrize("dtype", [*strategies.COPY_TYPES, torch.bool])
def test_values_follow_the_seed(fill, dtype):
    first, again, other = (fill((64,), dtype, seed=seed).double() for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@quick
@given(st.data(), st.lists(st.integers(1, 9), min_size=1, max_size=4), st.sampled_from([1, 8]))
def test_writable_layouts_never_overlap_and_keep_their_alignment(data, shape, align):
    layout = data.draw(strategies.layouts(shape, writable=True, align=align))
    places = torch.arange(layout.span).as_strided(layout.shape, layout.strides, layout.offset)
    assert places.unique().numel() == places.numel()
    assert all(number % align == 0 for number in (layout.offset, *layout.strides) if number != 1)


@quick
@given(strategies.sizes((64,), minimum=3, maximum=200, multiple=8))
def test_sizes_keep_their_limits(size):
    assert size in range(8, 201, 8)


@quick
@given(strategies.tensor_maps())
def test_every_drawn_tensor_map_is_legal(case):
    map = case.map(Guarded(case.layout, case.dtype).tensor)
    assert map.nbytes <= 32768
    assert case.coords[0] * case.dtype.itemsize % 16 == 0
