"""What every op needs to plan a call once for each layout of its tensors, and to repeat it cheaply."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from cute_kernels.runtime.device import simulator, this_thread
from cute_kernels.runtime.launch import Placeholder
from primitives import debug
from primitives.view import View, element_type

Plan = TypeVar("Plan")

_MAX_PLANS = 16384
_MAX_VARIANTS = 8


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """All that a plan may assume of a tensor, which includes its address modulo 16 and whether it has one."""
    return (
        type(tensor), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg(),
        (address := tensor.data_ptr()) and address & 15 | 16,
    )  # fmt: skip


def add_variant(
    variants: dict[Any, list[tuple[Any, ...]]], key: Hashable, tensors: Sequence[torch.Tensor | None], *plan: Any
) -> None:
    """List `(matches, *plan)` under a key that need not hold the tensors' layouts, and so is quicker to make.

    `matches(*others)` tests in native code that tensors have the `layout` of those given, but for their addresses.
    """
    listed = variants.get(key) or remember(variants, key, [])
    given = [tensor for tensor in tensors if tensor is not None]
    # The test fails whenever one tensor is passed twice.
    if len(listed) < _MAX_VARIANTS and len(set(map(id, given))) == len(given):
        guards = torch._C._dynamo.guards.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        listed.append((guards.check, *plan))


def mode() -> Hashable:
    """The settings outside a call's arguments that a plan depends on."""
    if forward_ad._current_level >= 0:
        raise RuntimeError("cute_kernels has no forward-mode derivatives; call it outside forward_ad.dual_level()")
    active = simulator.get()
    if active is not None:
        return active.arch, active.sm_count, debug.timeout()
    # A thread's first call matches no plan, so it goes through `device_of`, which gives the thread a CUDA context.
    return debug.timeout() if this_thread.has_context else object()


def remember(plans: dict[Any, Plan], key: Hashable, plan: Plan) -> Plan:
    """Add a plan to an op's cache, which starts afresh when it is full. The compiled kernels stay."""
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def placeholder_view(tensor: torch.Tensor) -> View:
    """A view of any tensor with this one's `layout`."""
    if tensor.numel() and not tensor.is_meta and not tensor.data_ptr():
        raise ValueError(
            f"a tensor of shape {tuple(tensor.shape)} has no memory, being fake or freed; pass one with values"
        )
    misalignment = tensor.data_ptr() & 15
    return replace(View.of(tensor), address=misalignment, source=Placeholder(misalignment))


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides[: len(shape)])


def fresh_view(shape: tuple[int, ...], dtype: torch.dtype) -> View:
    """A view of any result of `allocator` with this shape and type."""
    return View(0, element_type(dtype), shape, contiguous_strides(shape), Placeholder())


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *, strides: tuple[int, ...] | None = None
) -> Callable[[], torch.Tensor]:
    """A function that returns a new tensor from torch's allocator, by default a contiguous one."""
    strides = strides or contiguous_strides(shape)
    anywhere = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    if device.type != "cuda":
        return anywhere
    # What torch.compile's code allocates with. It takes half the time, but only on the current device.
    here = functools.partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]
    if torch.cuda.device_count() == 1:
        return here
    current, index = torch._C._cuda_getDevice, device.index
    return lambda: here() if current() == index else anywhere()
