"""From torch.matmul's shapes to problems with few batch dimensions."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from cute_kernels.gemm.activation import GATED
from cute_kernels.gemm.problem import MAX_BATCH_RANK, Problem, transposed
from primitives import View

MAX_SIZE = 2**31 - 2**12


def result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of `a @ b`, where a vector counts as one row of `a` or one column of `b`."""
    for name, shape in (("a", a), ("b", b)):
        if not shape:
            raise ValueError(f"{name} has no dimensions; pass a vector, a matrix or a batch of matrices")
    if a[-1] != b[-min(2, len(b))]:
        raise ValueError(
            f"a has shape {tuple(a)} and b {tuple(b)}; the last size of a must equal the second to last of b"
        )
    batch = []
    for left, right in itertools.zip_longest(reversed(a[:-2]), reversed(b[:-2]), fillvalue=1):
        if left != 1 and right != 1 and left != right:
            raise ValueError(f"a has shape {tuple(a)} and b {tuple(b)}; each batch size must be equal in both, or 1")
        batch.append(right if left == 1 else left)
    return (*reversed(batch), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def fused_shape(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, **like_result: Tensor | None
) -> tuple[int, ...]:
    """The shape of `activation(a @ b + bias)`, which the named tensors must have too."""
    shape, columns = result_shape(a.shape, b.shape), b.shape[-1] if b.ndim > 1 else 1
    if bias is not None and bias.shape != (columns,):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; pass a vector of {columns} elements, one per column")
    if activation in GATED:
        if columns % 2:
            raise ValueError(f"b has shape {tuple(b.shape)}; for {activation!r}, give it an even number of columns")
        shape = (*shape[:-1], columns // 2)
    for name, tensor in like_result.items():
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass a tensor of the result's shape, {shape}")
    return shape


def problems(
    a: View, b: View, out: View, bias: View | None, residual: View | None = None, kept: View | None = None
) -> Iterator[Problem]:
    """The problems that make up `out = a @ b + bias`: one, unless over three batch dimensions cannot be merged."""
    others = {name: view for name, view in (("residual", residual), ("kept", kept)) if view is not None}
    results = [out, *others.values()]
    if len(b.shape) == 1:
        b, results = _with_dimension(b, 1), [_with_dimension(view, len(view.shape)) for view in results]
    if len(a.shape) == 1:
        a, results = _with_dimension(a, 0), [_with_dimension(view, len(view.shape) - 1) for view in results]
    b, out = transposed(b), results[0]
    views = (a, b, *results)
    if max(*a.shape[-2:], *out.shape) > MAX_SIZE:
        raise ValueError(f"a has shape {a.shape} and the result {out.shape}; keep every size within {MAX_SIZE}")

    # Rows count as one more batch dimension, along which b is broadcast, so that a batch can fold into them.
    batch = out.shape[:-2]
    dims = [(size, tuple(_batch_stride(view, i - len(batch)) for view in views)) for i, size in enumerate(batch)]
    row_strides = (a.strides[-2], 0, *(view.strides[-2] for view in results))
    *dims, (rows, row_strides) = merged_dimensions([*dims, (a.shape[-2], row_strides)])
    by_size = sorted(dims, key=lambda dim: dim[0])
    looped, dims = (by_size[:-MAX_BATCH_RANK], by_size[-MAX_BATCH_RANK:]) if dims[MAX_BATCH_RANK:] else ([], dims)
    dims = dims or [(1, (0,) * len(views))]
    second_to_last = [(rows, stride) for stride in row_strides]
    second_to_last[1] = (b.shape[-2], b.strides[-2])

    for index in itertools.product(*(range(size) for size, _ in looped)):
        x, y, z, *added = (
            view.restride(
                (*(size for size, _ in dims), second_to_last[v][0], view.shape[-1]),
                (*(strides[v] for _, strides in dims), second_to_last[v][1], view.strides[-1]),
                sum(i * strides[v] for i, (_, strides) in zip(index, looped, strict=True)),
            )
            for v, view in enumerate(views)
        )
        found = dict(zip(others, added, strict=True))
        yield Problem(x, y, z, bias, residual=found.get("residual"), kept=found.get("kept"))


def _with_dimension(view: View, at: int) -> View:
    return view.restride((*view.shape[:at], 1, *view.shape[at:]), (*view.strides[:at], 0, *view.strides[at:]))


def _batch_stride(view: View, from_end: int) -> int:
    dim = len(view.shape) - 2 + from_end
    return view.strides[dim] if dim >= 0 and view.shape[dim] > 1 else 0


def merged_dimensions(dims: list[tuple[int, tuple[int, ...]]]) -> list[tuple[int, tuple[int, ...]]]:
    """Join neighbouring dimensions that every view walks as one. The last, the rows, always remains."""
    merged = dims[-1:]
    for size, strides in reversed(dims[:-1]):
        inner_size, inner_strides = merged[0]
        if size == 1:
            continue
        if inner_size == 1 and strides[1] == 0:
            merged[0] = (size, strides)
        elif strides == tuple(inner_size * stride for stride in inner_strides) and size * inner_size <= MAX_SIZE:
            merged[0] = (size * inner_size, inner_strides)
        else:
            merged.insert(0, (size, strides))
    return merged
