"""The three kinds of call as torch operators. Each is planned at the first call with its layouts and options."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from cutlass import Uint8
from torch import Tensor, is_grad_enabled

from cute_kernels.mla import checks
from cute_kernels.mla.plan import plan
from cute_kernels.mla.problem import VALUE_WIDTH, Problem
from cute_kernels.runtime import plans, torch_ops
from cute_kernels.runtime.checks import refuse_gradients
from cute_kernels.runtime.device import device_of
from cute_kernels.runtime.launch import Placeholder
from cute_kernels.runtime.plans import layout, mode, remember
from primitives import View

Results = list[tuple[tuple[int, ...], torch.dtype]]


def _prefill_results(q: Tensor) -> Results:
    rows = tuple(q.shape[:2])
    return [((*rows, VALUE_WIDTH), q.dtype), (rows, torch.float32), (rows, torch.float32)]


def _decode_results(q: Tensor) -> Results:
    batch, tokens, heads, _ = q.shape
    return [((batch, tokens, heads, VALUE_WIDTH), q.dtype), ((batch, heads, tokens), torch.float32)]


def _grouped(view: View, kv_heads: int = 1) -> View:
    """[batch, tokens, heads, ...] as [batch, kv heads, tokens, heads of a group, ...]."""
    (batch, tokens, heads, *rest), (outer, token, head, *inner) = view.shape, view.strides
    group = heads // kv_heads
    return view.restride((batch, kv_heads, tokens, group, *rest), (outer, group * head, token, head, *inner))


def _sinks(sink: View | None) -> View | None:
    return sink and sink.restride((1, 1, 1, *sink.shape), (0, 0, 0, *sink.strides))


def _prefill(inputs: Sequence[Any], results: Sequence[View], scale: float) -> Problem:
    """Each token is a request, and the keys are one page."""
    q, kv, indices, sink, lengths = inputs
    q, out, max_logits, lse = (_grouped(view.with_axis(1)) for view in (q, *results))
    return Problem(q, kv.with_axis(0), 1, indices, True, lengths, False, scale, _sinks(sink), out, lse, max_logits)


def _dense(inputs: Sequence[Any], results: Sequence[View], scale: float | None, causal: bool) -> Problem:
    (q, cache, table, lengths), (out, lse) = inputs, results
    scale, table = scale or q.shape[3] ** -0.5, table.with_axis(1, q.shape[1])
    q, out, lse = (_grouped(view, cache.shape[2]) for view in (q, out, lse.permute(0, 2, 1)))
    return Problem(q, cache, cache.shape[0], table, False, lengths, causal, scale, None, out, lse, None)


def _sparse_decode(inputs: Sequence[Any], results: Sequence[View], scale: float | None) -> Problem:
    (q, cache, indices, sink, lengths), (out, lse) = inputs, results
    scale, cache = scale or q.shape[3] ** -0.5, View(cache.address, Uint8, cache.shape, cache.strides, cache.source)
    q, out, lse = map(_grouped, (q, out, lse.permute(0, 2, 1)))
    return Problem(q, cache, cache.shape[0], indices, True, lengths, False, scale, _sinks(sink), out, lse, None)


@dataclass(frozen=True)
class Kind:
    """A kind of call, whose arguments are the tensors called `names`, and then its options."""

    names: tuple[str, ...]
    check: Callable[..., None]
    results: Callable[[Tensor], Results]
    problem: Callable[..., Problem]

    def run(self, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, options = arguments[: len(self.names)], arguments[len(self.names) :]
        try:
            key = (self.problem, *[tensor is None or layout(tensor) for tensor in tensors], options, mode())
            call = _calls.get(key)
        except (AttributeError, RuntimeError, TypeError):
            self.check(*arguments)
            raise
        if call is None:
            self.check(*arguments)
            call = remember(_calls, key, _Call(self, tensors, options))
        results = [allocate() for allocate in call.allocators]
        call.launches.run(*tensors, *results)
        return tuple(results)

    def run_operator(self, *arguments: Any) -> tuple[Tensor, ...]:
        """An exported program calls the operator, and not the function that refuses gradients."""
        if is_grad_enabled():
            refuse_gradients("ck.mla", **dict(zip(self.names, arguments, strict=False)))
        return self.run(*arguments)

    def fake(self, *arguments: Any) -> tuple[Tensor, ...]:
        self.check(*arguments)
        return tuple(arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in self.results(arguments[0]))


class _Call:
    def __init__(self, kind: Kind, tensors: Sequence[Any], options: Sequence[Any]) -> None:
        device, forms = device_of(**dict(zip(kind.names, tensors, strict=True))), kind.results(tensors[0])
        inputs = [None if tensor is None else plans.placeholder_view(tensor) for tensor in tensors]
        results = [plans.fresh_view(*form) for form in forms]
        self.allocators = [plans.allocator(*form, tensors[0].device) for form in forms]
        arguments = [view.source if view else Placeholder() for view in (*inputs, *results)]
        self.launches = plan(kind.problem(inputs, results, *options), arguments, device)


_calls: dict[tuple[Any, ...], _Call] = {}

PREFILL = Kind(("q", "kv", "indices", "attn_sink", "topk_length"), checks.check_prefill, _prefill_results, _prefill)
DENSE = Kind(("q", "k_cache", "block_table", "cache_seqlens"), checks.check_dense, _decode_results, _dense)
SPARSE_DECODE = Kind(
    ("q", "k_cache", "indices", "attn_sink", "topk_length"), checks.check_sparse_decode, _decode_results, _sparse_decode
)

prefill = torch_ops.register(
    "mla_sparse_prefill(Tensor q, Tensor kv, Tensor indices, Tensor? attn_sink, Tensor? topk_length, float scale)"
    " -> (Tensor, Tensor, Tensor)",
    PREFILL.run_operator,
    PREFILL.fake,
)
dense = torch_ops.register(
    "mla_dense_decode(Tensor q, Tensor k_cache, Tensor block_table, Tensor cache_seqlens, float? scale, bool causal)"
    " -> (Tensor, Tensor)",
    DENSE.run_operator,
    DENSE.fake,
)
sparse_decode = torch_ops.register(
    "mla_sparse_decode(Tensor q, Tensor k_cache, Tensor indices, Tensor? attn_sink, Tensor? topk_length, float? scale)"
    " -> (Tensor, Tensor)",
    SPARSE_DECODE.run_operator,
    SPARSE_DECODE.fake,
)
