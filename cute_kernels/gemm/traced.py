"""A user's activation, as the text of what it traces to.

The text is a plain value. It keys the plans and both kernel caches, passes through a torch operator, and is what the
kernel is built from, so no later change to the function or its variables can make those disagree.
"""

from collections.abc import Callable, Hashable
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Numeric
from cutlass._mlir import ir
from cutlass._mlir.dialects import func

from cute_kernels.runtime.compiler import dsl_lock
from cute_kernels.runtime.fingerprint import fingerprint
from cute_kernels.runtime.plans import remember

Function = Callable[[Any], Any]

_START = "module { func.func @activation("
_texts: dict[Hashable, str] = {}


def trace_activation(function: Function) -> str:
    """What `function` computes now, as a value to pass as `activation=`.

    `function` maps one float32 sum to a number, with arithmetic, comparisons, `abs`, `cute.math`, `cutlass.min`,
    `cutlass.max` and `cutlass.select_`. With `@cute.jit` it may also have conditionals and loops.
    """
    key = fingerprint(function)
    if key is None:
        return _trace(function)
    return _texts.get(key) or remember(_texts, key, _trace(function))


def is_traced(activation: str) -> bool:
    return activation.startswith(_START)


def _trace(function: Function) -> str:
    with dsl_lock, ir.Context(), ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            body = func.FuncOp("activation", ([Float32.mlir_type], [Float32.mlir_type])).add_entry_block()
        with ir.InsertionPoint(body):
            func.ReturnOp([_result(function, Float32(body.arguments[0])).ir_value()])
        return " ".join(line.strip() for line in str(module).splitlines())


def _result(function: Function, x: Float32) -> Float32:
    try:
        result = function(x)
        if not isinstance(result, Numeric | int | float | ir.Value):
            raise TypeError(f"it returned a {type(result).__name__}")
        return Float32(result)
    except Exception as error:
        raise TypeError(
            f"activation is {function!r}, which cannot be traced; map one number to one number with arithmetic, "
            "comparisons, abs, cute.math, cutlass.min, cutlass.max and cutlass.select_, and not with torch, numpy or "
            "math. For `if` or a loop, decorate a def with @cute.jit"
        ) from error


def replay(text: str, sums: cute.TensorSSA) -> cute.TensorSSA:
    """In a kernel: the traced function of each sum."""
    module, results = ir.Module.parse(text), cute.make_rmem_tensor(sums.shape, Float32)
    for i in range(cute.size(sums.shape)):
        copy = module.body.operations[0].operation.clone(ip=ir.InsertionPoint(module.body))
        body = copy.regions[0].blocks[0]
        body.arguments[0].replace_all_uses_with(sums[i].ir_value())
        *steps, end = body.operations
        for step in steps:
            ir.InsertionPoint.current.insert(step.detach_from_parent())
        results[i] = Float32(end.operands[0])
        copy.erase()
    return results.load()
