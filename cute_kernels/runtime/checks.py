"""Checks of tensor arguments that every op shares."""

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import is_fake

from primitives import View


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is a nested or {value.layout} tensor; pass a dense one")
    if type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_fake(value):
        raise TypeError(f"{name} is a {type(value).__name__}, which has no memory of its own; pass a plain tensor")
    if is_functorch_wrapped_tensor(value):
        raise TypeError(f"{name} comes from torch.vmap or torch.func; pass a plain tensor, and use torch.autograd")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; convert it to {' or '.join(map(str, dtypes))}")
    if value.is_neg():
        raise ValueError(f"{name} is a lazily negated view; pass {name}.resolve_neg()")


def refuse_gradients(op: str, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{name} requires a gradient, and {op} has no backward pass; call it under torch.no_grad() "
                f"or pass {name}.detach()"
            )


def span(view: View) -> int:
    """The bytes from a view's first element to the end of its last."""
    if 0 in view.shape:
        return 0
    return view.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)))


def check_writable(name: str, view: View) -> None:
    """Refuse a view unless each dimension steps over all the smaller ones, so that no element is written twice."""
    reach = 0
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size > 1 and stride <= reach and 0 not in view.shape:
            raise ValueError(
                f"{name} has shape {view.shape} and strides {view.strides}, so its elements may share memory; "
                "pass a tensor that is not expanded or overlapping"
            )
        reach += (size - 1) * stride
