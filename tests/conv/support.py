"""Operands for convolutions, torch's result on them, and a way to force a route."""

import contextlib
from unittest import mock

import torch
from torch.nn import functional

from cute_kernels.conv import api, cost
from cute_kernels.testing import Guarded, Layout, assert_equal, small_integers

BF16 = torch.bfloat16


def ours(x, weight, *args, **options):
    return getattr(api, f"conv{weight.ndim - 2}d")(x, weight, *args, **options)


def torchs(x, weight, bias=None, *args, **options):
    """In float64, where small integers are exact."""
    convolve = getattr(functional, f"conv{weight.ndim - 2}d")
    with torch.backends.cudnn.flags(enabled=False):
        return convolve(x.double(), weight.double(), None if bias is None else bias.double(), *args, **options)


def dense(shape, *, last=True):
    return Layout.dense(shape, (0, *range(2, len(shape)), 1) if last else None)


def filled(layout, device, dtype=BF16, seed=0):
    """Small integers, with NaN all round them."""
    values = small_integers(layout.shape, dtype, device=device, seed=seed)
    return Guarded(layout, dtype, device=device, values=values).tensor


def operands(shape, filters, taps, device, *, last=True, dtype=BF16):
    """`x`, `weight` and `bias`."""
    shapes = shape, (filters, shape[1], *taps)
    x, weight = (filled(dense(each, last=last), device, dtype, seed) for seed, each in enumerate(shapes))
    return x, weight, filled(Layout.dense((filters,)), device, dtype, 2)


def check(x, weight, *args, **options):
    result = ours(x, weight, *args, **options)
    assert_equal(result, torchs(x, weight, *args, **options))
    return result


@contextlib.contextmanager
def forced(route):
    """Convolutions take `route`, or the one that it picks if it is a function of the convolution and the device."""
    choose = route if callable(route) else lambda conv, device: route
    with mock.patch.object(cost, "choose", choose), mock.patch.object(api, "_calls", {}):
        yield
