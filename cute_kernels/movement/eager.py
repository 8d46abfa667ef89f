"""Run each op on real tensors, without autograd, planning it at the first call with its layouts."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch._C import _get_deterministic_algorithms, _increment_version

from cute_kernels.movement import calls
from cute_kernels.runtime.plans import add_variant, layout, mode, remember

_calls: dict[tuple[Any, ...], Any] = {}
_usual_scatters: dict[tuple[Any, ...], list[tuple[Any, ...]]] = {}
# What making a key raises for arguments of the wrong kind, which the checks can explain.
_NO_KEY = (AttributeError, RuntimeError, TypeError)


def permute(x: Tensor, dims: Sequence[int], out: Tensor | None = None) -> Tensor:
    try:
        key = ("permute", layout(x), x.is_conj(), tuple(dims), out is None or (layout(out), out.is_conj()), mode())
        call = _calls.get(key)
    except _NO_KEY:
        calls.check_permute(x, dims, out)
        raise
    if call is None:
        call = remember(_calls, key, calls.Permute(x, dims, out))
    if out is None:
        out = call.allocate()
    elif call.overlaps(out.data_ptr(), x.data_ptr()):
        return permute(permute(x, dims), range(x.ndim), out)
    else:
        _increment_version((out,))
    call.run(out, x)
    return out


def clone(x: Tensor) -> Tensor:
    return permute(x, range(x.ndim))


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    try:
        key = ("gather", layout(x), x.is_conj(), layout(index), mode())
        call = _calls.get(key)
    except _NO_KEY:
        calls.check_gather(x, index)
        raise
    if call is None:
        call = remember(_calls, key, calls.Gather(x, index))
    out = call.allocate()
    call.run(out, x, index)
    return out


def scatter_add_rows(out: Tensor, index: Tensor, src: Tensor, weights: Tensor | None) -> None:
    """With no result to allocate, most of a small call's time is its key. So the usual call has a shorter one."""
    repeatable = _get_deterministic_algorithms()
    try:
        x, y, z = out.data_ptr(), index.data_ptr(), src.data_ptr()
        options = (out.shape, src.shape, repeatable, mode())
        usual = weights is None and x and y and z and not (x | y | z) & 15
        for matches, size, y_size, z_size, native, pick in _usual_scatters.get(options, ()) if usual else ():
            # `Call.overlaps`, without its loop.
            if not (-y_size < y - x < size or -z_size < z - x < size) and matches(out, index, src):
                _increment_version((out,))
                native(*pick((x, y, z)))
                return
        tensors = (out, index, src) if weights is None else (out, index, src, weights)
        call = _calls.get(key := ("scatter", *map(layout, tensors), options))
    except _NO_KEY:
        calls.check_scatter(out, index, src, weights)
        raise
    if call is None:
        call = remember(_calls, key, calls.Scatter(out, index, src, weights, repeatable))
    if call.overlaps(*[tensor.data_ptr() for tensor in tensors]):
        scatter_add_rows(out, clone(index), clone(src), None if weights is None else clone(weights))
        return
    _increment_version((out,))
    call.run(*tensors)
    if usual and call.launches.native is not None:
        add_variant(_usual_scatters, options, tensors, *call.spans, call.launches.native, call.launches.pick)


def summed_rows(src: Tensor, index: Tensor, rows: int) -> Tensor:
    """`scatter_add_rows` on `rows` rows of zeros, which are gathered from no rows at all."""
    result = gather_rows(src.new_empty(0, *src.shape[1:]), index.new_empty(1).expand(rows))
    scatter_add_rows(result, index, src, None)
    return result


def weighted_gradients(gradient: Tensor, index: Tensor, src: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `src` and `weights`, given that of the result of `scatter_add_rows`."""
    gathered, products = gather_rows(gradient, index), weights.new_empty(len(index))
    key = ("weigh", layout(index), layout(src), layout(weights), len(gradient), mode())
    call = _calls.get(key) or remember(_calls, key, calls.Weigh(gathered, index, src, weights, len(gradient)))
    call.run(gathered, index, src, weights, products)
    return gathered, products
