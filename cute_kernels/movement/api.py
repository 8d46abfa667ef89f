"""`ck.permute`, `ck.gather_rows` and `ck.scatter_add_rows`: eagerly, with autograd, and under torch.compile."""

from collections.abc import Sequence

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from cute_kernels.movement import calls, eager, operators
from cute_kernels.runtime import checks


def _need_gradients(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            return is_grad_enabled()
    return False


def permute(x: Tensor, dims: Sequence[int], *, out: Tensor | None = None) -> Tensor:
    """A contiguous copy of `x.permute(dims)`, bit for bit.

    `x` has any layout and any type of 1, 2, 4 or 8 bytes. If `out` is given, the result is written to it, in its
    layout; it may overlap `x`, and the call then has no backward pass.
    """
    differentiable = _need_gradients(x, out)
    if not differentiable and not is_compiling():
        return eager.permute(x, dims, out)
    if not is_compiling():
        calls.check_permute(x, dims, out)
    if out is None:
        return operators.permute(x, list(dims))
    checks.refuse_gradients("ck.permute with out", x=x, out=out)
    operators.permute_into(x, list(dims), out)
    return out


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """A contiguous tensor whose row `i` is `x[index[i]]`, or zeros if `index[i]` is not from 0 to `len(x) - 1`.

    `x` has any layout and any type of 1, 2, 4 or 8 bytes; its rows are along the first dimension. `index` is a vector
    of int32 or int64. A gradient needs float32, bfloat16 or float16.
    """
    if not is_compiling():
        if not _need_gradients(x):
            return eager.gather_rows(x, index)
        calls.check_gather(x, index)
    return operators.gather_rows(x, index)


def scatter_add_rows(out: Tensor, index: Tensor, src: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """Add `weights[i] * src[i]` to `out[index[i]]` for each `i` whose index is from 0 to `len(out) - 1`; return `out`.

    `out` and `src` are both float32, bfloat16 or float16, in any layout. `index` is a vector of int32 or int64, and
    `weights` one of float32 or of `out`'s type. Sums are in float32 and rounded once. Their order is fixed only
    under `torch.use_deterministic_algorithms(True)`.
    """
    if _need_gradients(out, src, weights):
        if is_compiling():
            return operators.scatter_with_gradients(out, index, src, weights)
        return operators.scatter_and_record(out, index, src, weights)
    (operators if is_compiling() else eager).scatter_add_rows(out, index, src, weights)
    return out
