"""Run each op between guard bands and compare it with torch, through a kernel of the test's choice."""

import contextlib
from unittest import mock

import pytest
import torch

import cute_kernels as ck
from cute_kernels.movement import copies, eager, transpose
from cute_kernels.runtime.launch import Launch
from cute_kernels.testing import Guarded, Layout, assert_equal, random_values, small_integers

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")]


@contextlib.contextmanager
def planning(*patches):
    """Plan afresh with each (module, name, value) in force. Yields the set of kernels that get planned."""
    kernels, prepare = set(), Launch.prepare

    def record(launch, device):
        kernels.add(launch.program.kernel.__name__)
        return prepare(launch, device)

    with contextlib.ExitStack() as stack:
        for patch in (*patches, (eager, "_calls", {}), (eager, "_usual_scatters", {}), (Launch, "prepare", record)):
            stack.enter_context(mock.patch.object(*patch))
        yield kernels


def as_if_large():
    """Give small tensors the kernels of large ones."""
    return planning((copies, "FEW_UNITS", 0), (copies, "CACHED_BYTES", 0), (transpose, "CACHED_BYTES", 0))


@contextlib.contextmanager
def deterministic(enabled=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def guarded(layout, dtype, device, fill=random_values, seed=0):
    shape = layout.shape if isinstance(layout, Layout) else layout
    return Guarded(layout, dtype, device=device, values=fill(shape, dtype, device=device, seed=seed))


def indices(count, rows, device, *, dtype=torch.int64, skewed=False, seed=0):
    """Mostly valid rows. The invalid ones include int64 values whose low half alone would be valid."""
    generator = torch.Generator().manual_seed(seed)
    index = torch.randint(max(rows, 1), (count,), generator=generator)
    if skewed:
        index[torch.rand(count, generator=generator) < 0.5] = rows // 2
    invalid = [-1, rows, 2**31 - 1, -(2**31), *([2**32, -(2**63)] if dtype == torch.int64 else [])]
    places = torch.randperm(count, generator=generator)[: count // 8]
    index[places] = torch.tensor(invalid)[torch.arange(len(places)) % len(invalid)]
    return index.to(device, dtype)


def gathered(x, index):
    """`gather_rows` in torch."""
    padded = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
    return padded[index.where((index >= 0) & (index < len(x)), len(x))]


def scattered(out, index, src, weights=None):
    """`scatter_add_rows` in torch, in float64 and not in place."""
    valid = (index >= 0) & (index < len(out))
    terms = src[valid].double()
    if weights is not None:
        terms = terms * weights[valid].double().view(-1, *[1] * (src.ndim - 1))
    return out.double().index_add(0, index[valid], terms)


def check_permute(layout, dims, dtype, device, out_layout=None):
    x, shape = guarded(layout, dtype, device), tuple(getattr(layout, "shape", layout)[dim] for dim in dims)
    out = Guarded(out_layout or shape, dtype, device=device)
    assert ck.permute(x.tensor, dims, out=out.tensor) is out.tensor
    assert torch.equal(out.tensor, x.tensor.permute(dims))
    x.check()
    out.check()


def check_gather(layout, index, dtype):
    x = guarded(layout, dtype, index.device)
    result = ck.gather_rows(x.tensor, index)
    assert result.is_contiguous()
    assert torch.equal(result, gathered(x.tensor, index))
    x.check()


def check_scatter(out_layout, index, src_layout, dtype, weight_dtype=None):
    """Small integers make every sum exact, so the result must be torch's, rounded once."""
    out, src = (guarded(x, dtype, index.device, small_integers, i) for i, x in enumerate((out_layout, src_layout)))
    weights = weight_dtype and guarded(Layout(index.shape, (2,), 1), weight_dtype, index.device, small_integers).tensor
    expected = scattered(out.tensor, index, src.tensor, weights)
    assert ck.scatter_add_rows(out.tensor, index, src.tensor, weights=weights) is out.tensor
    assert_equal(out.tensor, expected)
    out.check()
    src.check()
