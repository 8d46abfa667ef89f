"""From a function that is passed as `activation=` to its text, eagerly and under torch.compile."""

import torch
from torch.compiler import is_compiling

from cute_kernels.gemm.traced import Function, trace_activation
from cute_kernels.runtime.fingerprint import is_self_contained


def text_of(function: Function) -> str:
    """A graph is guarded by a function's code alone, so one that reads variables must be traced at each call."""
    if not is_compiling():
        return trace_activation(function)
    text = _constant_text(function)
    if text is None:
        torch._dynamo.graph_break(
            msg="activation reads variables; pass the result of ck.trace_activation, called outside torch.compile"
        )
        return torch.compiler.disable(trace_activation)(function)
    return text


def _constant_text(function: Function) -> str | None:
    return trace_activation(function) if is_self_contained(function) else None


# What `torch.compiler.assume_constant_result` does, without its second of importing the compiler.
vars(_constant_text)["_dynamo_marked_constant"] = True
