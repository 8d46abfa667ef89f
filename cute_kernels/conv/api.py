"""`ck.conv1d`, `ck.conv2d` and `ck.conv3d`, eagerly and under torch.compile."""

from typing import Any, Protocol

from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from cute_kernels.conv.checks import Sizes, check, check_limits, explicit_padding, per_axis
from cute_kernels.conv.geometry import Convolution, channels_last
from cute_kernels.conv.plan import plan
from cute_kernels.gemm import architectures
from cute_kernels.gemm.activation import check_name
from cute_kernels.gemm.api import autocast
from cute_kernels.gemm.traced import Function
from cute_kernels.gemm.user_function import text_of
from cute_kernels.runtime import plans, torch_ops
from cute_kernels.runtime.checks import refuse_gradients
from cute_kernels.runtime.device import device_of
from cute_kernels.runtime.launch import Placeholder
from cute_kernels.runtime.plans import layout, mode, remember


class Convolve(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        activation: str | Function | None = None,
        residual: Tensor | None = None,
    ) -> Tensor: ...


def _over(axes: str) -> Convolve:
    """The axes are letters, since torch.compile would make a symbol of a number."""
    name = f"ck.conv{len(axes)}d"

    def convolve(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        activation: str | Function | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`activation(convolution + bias) + residual`, in float32 and rounded once.

        The other arguments, and the result's shape, are those of the function of this name in `torch.nn.functional`,
        but `groups` must be 1. `x` and `weight` are both bfloat16 or both float16, in any layout. Channels-last is the
        fastest, and gives a channels-last result. `activation` is None, "relu", "gelu", "gelu_tanh", "silu", or a
        function that `ck.trace_activation` takes. The same call gives the same bits every time. It follows autocast,
        and has no backward pass.
        """
        rank = len(axes)
        if groups != 1:
            raise ValueError(f"groups is {groups!r}, and grouped convolution is not supported; pass 1, or use torch")
        if activation is not None and callable(activation):
            activation = text_of(activation)
        if _is_any_autocast_enabled():
            x, weight = _autocast(x, rank), _autocast(weight, rank)
        if not is_compiling():
            return _eager(rank, x, weight, bias, stride, padding, dilation, activation, residual)
        refuse_gradients(name, x=x, weight=weight, bias=bias, residual=residual)
        check_name(activation)
        strides, dilations = per_axis("stride", stride, rank, 1), per_axis("dilation", dilation, rank, 1)
        return _operator(x, weight, bias, strides, explicit_padding(padding, rank), dilations, activation, residual)

    convolve.__name__ = convolve.__qualname__ = name.removeprefix("ck.")
    return convolve


conv1d, conv2d, conv3d = map(_over, ("w", "hw", "dhw"))


def _autocast(tensor: Tensor, rank: int) -> Tensor:
    """Channels that are last stay last, even if there is only one."""
    channels = -rank - 1
    if isinstance(tensor, Tensor) and tensor.ndim > rank and tensor.stride(channels) < tensor.stride(-rank):
        return autocast(tensor.movedim(channels, -1)).movedim(-1, channels)
    return autocast(tensor)


class _Call:
    """The launches for all calls with the same layouts and options. They run on `(x, weight, out, bias, residual)`."""

    def __init__(self, rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> None:
        *_, activation, residual = options
        result = check(rank, x, weight, bias, *options)
        check_limits(x, weight, result)
        device = device_of(x=x, weight=weight, bias=bias, residual=residual)
        architectures.check(device)
        self.allocate = plans.allocator(result.shape, x.dtype, x.device, strides=result.strides)
        inputs, filters, out = *map(plans.placeholder_view, (x, weight)), plans.fresh_view(result.shape, x.dtype)
        added, last = (None if tensor is None else plans.placeholder_view(tensor) for tensor in (bias, residual))
        views = (channels_last(view, rank) for view in (inputs, filters, out.restride(result.shape, result.strides)))
        conv = Convolution(*views, result.axes, added, activation, last and channels_last(last, rank))  # type: ignore[call-arg,arg-type]
        sources = [Placeholder() if view is None else view.source for view in (inputs, filters, out, added, last)]
        self.launches = plan(conv, device).sequence(sources)


_calls: dict[tuple[Any, ...], _Call] = {}


def _eager(
    rank: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    arguments = (rank, x, weight, bias, stride, padding, dilation, activation, residual)
    try:
        tensors = layout(x), layout(weight), bias is None or layout(bias), residual is None or layout(residual)
        key = (rank, tensors, _key(stride), _key(padding), _key(dilation), activation, mode())
        call = _calls.get(key)
    except (AttributeError, RuntimeError, TypeError):
        check(*arguments)
        raise
    if call is None:
        call = remember(_calls, key, _Call(*arguments))
    if is_grad_enabled():
        refuse_gradients(f"ck.conv{rank}d", x=x, weight=weight, bias=bias, residual=residual)
    out, launches = call.allocate(), call.launches
    if launches.native is None:
        launches.run(x, weight, out, bias, residual)
    else:
        added, last = bias is None or bias.data_ptr(), residual is None or residual.data_ptr()
        launches.native(*launches.pick((x.data_ptr(), weight.data_ptr(), out.data_ptr(), added, last)))
    return out


def _key(sizes: Sizes | str) -> Any:
    return tuple(sizes) if isinstance(sizes, list) else sizes


def _arguments(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int] | None, *rest: Any
) -> tuple[Any, ...]:
    """From the operator's to those of `check` and `_eager`."""
    return len(stride), x, weight, bias, stride, "same" if padding is None else padding, *rest


def _fake(x: Tensor, *rest: Any) -> Tensor:
    result = check(*_arguments(x, *rest))
    return x.new_empty_strided(result.shape, result.strides)


_operator = torch_ops.register(
    "convolution(Tensor x, Tensor weight, Tensor? bias, SymInt[] stride, SymInt[]? padding, SymInt[] dilation, "
    "str? activation, Tensor? residual) -> Tensor",
    lambda *arguments: _eager(*_arguments(*arguments)),
    _fake,
)
