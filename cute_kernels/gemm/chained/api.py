"""`ck.chained_gemm`, eagerly and under torch.compile."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from cute_kernels.gemm import architectures, shapes
from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.chained.chain import MAX_WIDTH
from cute_kernels.gemm.chained.plan import plan
from cute_kernels.gemm.operand_types import HALVES
from cute_kernels.gemm.traced import Function
from cute_kernels.gemm.user_function import text_of
from cute_kernels.runtime import checks, plans, torch_ops
from cute_kernels.runtime.device import device_of
from cute_kernels.runtime.plans import layout, mode, remember


def chained_gemm(a: Tensor, b: Tensor, c: Tensor, activation: str | Function | None = None) -> Tensor:
    """`activation(a @ b) @ c` for `a` [..., K], `b` [K, H] and `c` [H, N], with H up to 256.

    All three are bfloat16 or all are float16, in any layout, and so is the result. `activation` is None, "relu",
    "gelu", "gelu_tanh", "silu", or a function that `ck.trace_activation` takes. It is applied to float32 sums, which
    are then rounded to the inputs' type. On Hopper and Blackwell the intermediate never leaves the SM.
    """
    if callable(activation):
        activation = text_of(activation)
    if is_compiling():
        checks.refuse_gradients("ck.chained_gemm", a=a, b=b, c=c)
        check_name(activation)
        return _chained_op(a, b, c, activation)
    return _eager(a, b, c, activation)


def _check(a: Tensor, b: Tensor, c: Tensor, activation: str | None) -> tuple[int, ...]:
    """Refuse what `chained_gemm` does not take, and return the shape of the result."""
    checks.check_tensor("a", a, HALVES)
    for name, weight in (("b", b), ("c", c)):
        checks.check_tensor(name, weight, (a.dtype,))
        if weight.ndim != 2:
            raise ValueError(f"{name} has shape {tuple(weight.shape)}; pass one matrix, which all the rows of a share")
    *rows, width = shapes.result_shape(a.shape, b.shape)
    if width > MAX_WIDTH:
        raise ValueError(f"b has {width} columns and the limit is {MAX_WIDTH}; call ck.gemm twice instead")
    if c.shape[0] != width:
        raise ValueError(f"c has shape {tuple(c.shape)}; give it {width} rows, one for each column of b")
    check_name(activation)
    return (*rows, c.shape[1])


class _Call:
    """The launches for all calls with the same layouts and activation. They run on `(a, b, c, out)`."""

    def __init__(self, a: Tensor, b: Tensor, c: Tensor, activation: str | None) -> None:
        shape, device = _check(a, b, c, activation), device_of(a=a, b=b, c=c)
        architectures.check(device)
        left, right, last = map(plans.placeholder_view, (a, b, c))
        out = plans.fresh_view(shape, a.dtype)
        self.allocate = plans.allocator(shape, a.dtype, a.device)
        planner = plan(left, right, last, out, activation, device)
        self.launches = planner.sequence([view.source for view in (left, right, last, out)])


_calls: dict[tuple[Any, ...], _Call] = {}


def _eager(a: Tensor, b: Tensor, c: Tensor, activation: str | None) -> Tensor:
    try:
        key = (layout(a), layout(b), layout(c), activation, mode())
        call = _calls.get(key)
    except (AttributeError, RuntimeError, TypeError):
        _check(a, b, c, activation)
        raise
    if call is None:
        call = remember(_calls, key, _Call(a, b, c, activation))
    if a.requires_grad or b.requires_grad or c.requires_grad:
        checks.refuse_gradients("ck.chained_gemm", a=a, b=b, c=c)
    out, launches = call.allocate(), call.launches
    if launches.native is None:
        launches.run(a, b, c, out)
    else:
        launches.native(*launches.pick((a.data_ptr(), b.data_ptr(), c.data_ptr(), out.data_ptr())))
    return out


def _fake(a: Tensor, b: Tensor, c: Tensor, activation: str | None) -> Tensor:
    return a.new_empty(_check(a, b, c, activation))


_chained_op = torch_ops.register("chained_gemm(Tensor a, Tensor b, Tensor c, str? activation) -> Tensor", _eager, _fake)
