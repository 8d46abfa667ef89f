"""Registration with torch, through which torch.compile and torch.export see an op.

The dispatcher takes longer to reach a Python kernel than a small kernel takes to run. So an operator that is called
on plain tensors, with nothing tracing or intercepting it, goes straight to its kernel, `operator.run`. That serves
every compiler backend, and eager backward passes. Inductor's code names `run` itself, which saves the test too.
"""

import functools
import sys
from collections.abc import Callable
from operator import or_
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import DispatchKey, DispatchKeySet, _dispatch_keys, _dispatch_tls_local_include_set, _has_torch_function

_library = torch.library.Library("cute_kernels", "FRAGMENT")
_PLAIN_KEYS = "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect".split()
_OTHER_KEYS = ~functools.reduce(or_, (DispatchKeySet(getattr(DispatchKey, name)).raw_repr() for name in _PLAIN_KEYS))
# For each operator, what runs it and records its backward pass.
_recorders: dict[str, Callable[..., Any]] = {}


def register(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Define `torch.ops.cute_kernels.<name>`, which takes tensors of any layout. CPU ones go to the simulator.

    `run` checks its own arguments, and may get any sequence for a list.
    """
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    overload = getattr(torch.ops.cute_kernels, name).default
    overload.run = run
    # This changes the operator's hash, so it comes before any table can hold the operator.
    overload._op = _shortcut(overload, run)
    _library.impl(name, run, "CompositeExplicitAutograd")

    def traced(*args: Any, **kwargs: Any) -> Any:
        _teach_inductor(name)  # Inductor runs this as it lowers the operator.
        return fake(*args, **kwargs)

    torch.library.register_fake(overload.name(), traced, lib=_library)
    return overload


def compose(schema: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Define an operator that stands for the calls that `function` makes. It may do what Dynamo cannot trace."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.cute_kernels, name).default


def _shortcut(overload: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """What calling the operator does: the same as the dispatcher, which it leaves every unusual call to."""
    dispatch, name = overload._op, overload.name()
    types = [str(argument.type) for argument in overload._schema.arguments]
    if any("Tensor" in kind and "List" in kind for kind in types):
        return dispatch
    count, tensors = len(types), [i for i, kind in enumerate(types) if "Tensor" in kind]

    @functools.wraps(dispatch)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != count or _has_torch_function(args):
            return dispatch(*args, **kwargs)
        keys, tracked = _dispatch_tls_local_include_set().raw_repr(), False
        for i in tensors:
            if (tensor := args[i]) is not None:
                if not isinstance(tensor, Tensor):
                    return dispatch(*args)
                keys |= _dispatch_keys(tensor).raw_repr()
                tracked = tracked or tensor.requires_grad
        if keys & _OTHER_KEYS:
            return dispatch(*args)
        return _recorders.get(name, dispatch)(*args) if tracked and is_grad_enabled() else run(*args)

    return call


def differentiate(operator: Any, keep: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Give an operator a backward pass: `backward(ctx, gradient)`, after `keep(ctx, inputs, output)`."""
    torch.library.register_autograd(operator, backward, setup_context=keep, lib=_library)
    run = operator.run

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        keep(ctx, inputs, output)
        return output

    _recorders[operator.name()] = recorder(operator.name().partition("::")[2], forward, backward)


def recorder(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """The `apply` of an autograd function, without the slow Python that only torch.func needs."""
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(f"ck_{name}_", (torch.autograd.Function,), members)
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def _teach_inductor(name: str) -> None:
    """If Inductor is loaded, have its code call the operator's kernel: its tensors are plain and need no checks."""
    registry = sys.modules.get("torch._inductor.codegen.custom_extern_kernel_codegen")
    if registry is not None:
        entry = registry.CustomCodegen(python=_write_call)
        registry.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.cute_kernels.{name}.default"] = entry


def _write_call(node: Any, _: Any) -> None:
    from torch._inductor.virtualized import V

    node.python_kernel_name += ".run"
    V.graph.wrapper_code.generate_fallback_kernel(node)
