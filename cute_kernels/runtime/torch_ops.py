"""Registration with torch, through which torch.compile and torch.export see an op. Eager calls bypass it."""

from collections.abc import Callable
from typing import Any

import torch

_library = torch.library.Library("cute_kernels", "FRAGMENT")


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Define `torch.ops.cute_kernels.<name>`, which takes tensors of any layout. CPU ones go to the simulator."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cute_kernels::{name}", fake, lib=_library)
    return getattr(torch.ops.cute_kernels, name).default


def differentiate(operator: Any, keep: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Give an operator a backward pass: `backward(ctx, gradient)`, after `keep(ctx, inputs, output)`."""
    torch.library.register_autograd(operator, backward, setup_context=keep, lib=_library)
