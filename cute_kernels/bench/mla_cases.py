"""The attention calls that the benchmark times: d_qk 576, d_v 512 and bfloat16 queries."""

import importlib
import importlib.util
import inspect
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cute_kernels import mla
from cute_kernels.bench.timing import Inputs, input_sets
from cute_kernels.indexing import ceil_div, round_up
from cute_kernels.mla.problem import KEY_WIDTH, QUANTISED_BYTES, VALUE_WIDTH
from cute_kernels.testing import assert_close, attention

_SCALE = KEY_WIDTH**-0.5
_PAGE = 64
_CONTEXT = 8192
"""The keys of a request among which sparse decode chooses."""
_PAIR_FLOPS = 2 * (KEY_WIDTH + VALUE_WIDTH)
_ROW_BYTES = 2 * (KEY_WIDTH + VALUE_WIDTH)
_CHECKED = slice(-2, None)

Results = tuple[Tensor, ...]


def _flashmla(name: str) -> Callable[..., Any] | None:
    """A function of FlashMLA. Builds that also have later kernels keep Hopper's behind `use_legacy`."""
    if importlib.util.find_spec("flash_mla") is None:
        return None
    function = getattr(importlib.import_module("flash_mla"), name)
    return partial(function, use_legacy=True) if "use_legacy" in inspect.signature(function).parameters else function


def _flashmla_decode() -> Callable[..., Results] | None:
    """Its schedule is made at the first call and then reused, as it is by the layers of a model."""
    decode, make_metadata = _flashmla("flash_mla_with_kvcache"), _flashmla("get_mla_metadata")
    if decode is None or make_metadata is None:
        return None
    metadata = make_metadata()[0]
    return lambda *tensors, **options: decode(*tensors, VALUE_WIDTH, metadata, **options)


def _padder() -> Callable[[Tensor], Tensor]:
    """Pads queries to the 64 or 128 heads of FlashMLA's sparse kernels. The first are reused, so that is not timed."""
    first: list[Tensor] = []

    def padded(q: Tensor) -> Tensor:
        missing = round_up(q.shape[-2], 64) - q.shape[-2]
        if missing and not first:
            first.append(torch.nn.functional.pad(q, (0, 0, 0, missing)))
        return first[0] if missing else q

    return padded


def _choices(rows: int, keys: int, count: int) -> Tensor:
    """`count` different keys for each row, in random order."""
    parts = [torch.rand(min(512, rows - first), keys, device="cuda") for first in range(0, rows, 512)]
    return torch.cat([part.topk(count).indices for part in parts]).int()


@dataclass(frozen=True)
class PrefillCase:
    queries: int
    keys: int
    heads: int
    topk: int

    @property
    def name(self) -> str:
        return f"mla sparse prefill: {self.queries} queries, {self.keys} keys, {self.heads} heads, top {self.topk}"

    @property
    def flops(self) -> int:
        return _PAIR_FLOPS * self.queries * self.heads * self.topk

    @property
    def nbytes(self) -> int:
        keys = min(self.keys, self.queries * self.topk)
        return self.queries * (self.heads * _ROW_BYTES + 4 * self.topk) + 2 * keys * KEY_WIDTH

    def inputs(self) -> list[Inputs]:
        sets = input_sets([(self.queries, self.heads, KEY_WIDTH), (self.keys, 1, KEY_WIDTH)], torch.bfloat16)
        return [(q, kv, _choices(self.queries, self.keys, self.topk)[:, None]) for q, kv in sets]

    def ours(self, *inputs: Tensor) -> Results:
        q, kv, indices = inputs
        return mla.flash_mla_sparse_fwd(q, kv, indices, _SCALE)

    def check(self, function: Callable[..., Results], inputs: Inputs, *, ours: bool) -> None:
        q, kv, indices = inputs
        expected = attention.sparse_prefill_reference(q[_CHECKED], kv, indices[_CHECKED], _SCALE)
        for result, reference in zip(function(*inputs), expected, strict=False):
            assert_close(result[_CHECKED, : self.heads], reference)

    def peer(self, name: str) -> Callable[..., Results] | None:
        if name == "torch":
            return _prefill_in_torch
        prefill, padded = _flashmla("flash_mla_sparse_fwd") if name == "flashmla" else None, _padder()
        return prefill and (lambda q, kv, indices: prefill(padded(q), kv, indices, _SCALE))


def _prefill_in_torch(q: Tensor, kv: Tensor, indices: Tensor) -> Results:
    """512 queries at a time, which keeps the gathered keys to a few gigabytes."""
    outputs = []
    for rows, chosen in zip(q.split(512), indices.split(512), strict=True):
        keys = kv[:, 0][chosen[:, 0]]
        outputs.append((rows @ keys.mT * _SCALE).softmax(-1) @ keys[..., :VALUE_WIDTH])
    return (torch.cat(outputs),)


@dataclass(frozen=True)
class DenseCase:
    """Causal, with shuffled pages of 64. If `ragged`, the lengths run evenly from near 0 to twice `keys`."""

    batch: int
    queries: int
    heads: int
    keys: int
    ragged: bool = False

    @property
    def name(self) -> str:
        keys = f"{'about ' * self.ragged}{self.keys} keys"
        return f"mla dense decode: batch {self.batch}, {self.queries} queries, {self.heads} heads, {keys}"

    @property
    def flops(self) -> int:
        return _PAIR_FLOPS * self.batch * self.queries * self.heads * self.keys

    @property
    def nbytes(self) -> int:
        return self.batch * (self.queries * self.heads * _ROW_BYTES + 2 * self.keys * KEY_WIDTH)

    def inputs(self) -> list[Inputs]:
        spread = [max(self.keys * (2 * i + 1) // self.batch, self.queries) for i in range(self.batch)]
        lengths = random.Random(0).sample(spread, self.batch) if self.ragged else [self.keys] * self.batch
        counts = [ceil_div(length, _PAGE) for length in lengths]
        pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).cuda()
        shapes = [(self.batch, self.queries, self.heads, KEY_WIDTH), (sum(counts), _PAGE, 1, KEY_WIDTH)]
        on_device = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        return [(q, cache, table, on_device) for q, cache in input_sets(shapes, torch.bfloat16)]

    def ours(self, *inputs: Tensor) -> Results:
        q, cache, table, lengths = inputs
        return mla.flash_mla_with_kvcache(q, cache, table, lengths, VALUE_WIDTH, causal=True)

    def check(self, function: Callable[..., Results], inputs: Inputs, *, ours: bool) -> None:
        q, cache, table, lengths = inputs
        expected = attention.dense_decode_reference(q[_CHECKED], cache, table[_CHECKED], lengths[_CHECKED], causal=True)
        for result, reference in zip(function(*inputs), expected, strict=True):
            assert_close(result[_CHECKED], reference)

    def peer(self, name: str) -> Callable[..., Results] | None:
        decode = _flashmla_decode() if name == "flashmla" else None
        return decode and partial(decode, causal=True)


@dataclass(frozen=True)
class SparseDecodeCase:
    """Each query chooses for itself among the keys of its request."""

    batch: int
    queries: int
    heads: int
    topk: int

    @property
    def name(self) -> str:
        return f"mla fp8 sparse decode: batch {self.batch}, {self.queries} queries, {self.heads} heads, top {self.topk}"

    @property
    def flops(self) -> int:
        return _PAIR_FLOPS * self.batch * self.queries * self.heads * self.topk

    @property
    def nbytes(self) -> int:
        distinct = round(_CONTEXT * (1 - (1 - self.topk / _CONTEXT) ** self.queries))
        return self.batch * (self.queries * (self.heads * _ROW_BYTES + 4 * self.topk) + distinct * QUANTISED_BYTES)

    def inputs(self) -> list[Inputs]:
        """There are as many sets as if the caches held only the chosen keys."""
        shapes = [(self.batch, self.queries, self.heads, KEY_WIDTH), (self.batch * self.topk, QUANTISED_BYTES // 2)]
        context = attention.quantize_keys(torch.randn(_CONTEXT // _PAGE, _PAGE, 1, KEY_WIDTH, device="cuda"))
        starts = _CONTEXT * torch.arange(self.batch, dtype=torch.int32, device="cuda").view(-1, 1, 1)
        indices = starts + _choices(self.batch * self.queries, _CONTEXT, self.topk).view(self.batch, self.queries, -1)
        return [
            (q, context.repeat(self.batch, 1, 1, 1), indices.clone()) for q, _ in input_sets(shapes, torch.bfloat16)
        ]

    def ours(self, *inputs: Tensor) -> Results:
        q, cache, indices = inputs
        return mla.flash_mla_with_kvcache(q, cache, None, None, VALUE_WIDTH, is_fp8_kvcache=True, indices=indices)

    def check(self, function: Callable[..., Results], inputs: Inputs, *, ours: bool) -> None:
        (q, cache, indices), (out, lse) = inputs, function(*inputs)
        expected = attention.sparse_decode_reference(q[_CHECKED], cache, indices[_CHECKED])
        assert_close(out[_CHECKED, :, : self.heads], expected[0])
        assert_close(lse[_CHECKED, : self.heads], expected[1])

    def peer(self, name: str) -> Callable[..., Results] | None:
        decode, padded = _flashmla_decode() if name == "flashmla" else None, _padder()
        return decode and (
            lambda q, cache, indices: decode(padded(q), cache, None, None, is_fp8_kvcache=True, indices=indices)
        )


STANDARD = (
    PrefillCase(4096, 8192, 128, 2048),
    PrefillCase(4096, 65536, 128, 2048),
    PrefillCase(4096, 32768, 64, 512),
    PrefillCase(4096, 8192, 16, 2048),
    DenseCase(128, 1, 16, 4096),
    DenseCase(128, 2, 128, 4096),
    DenseCase(4, 1, 16, 32768),
    DenseCase(1, 1, 128, 8192),
    SparseDecodeCase(128, 2, 128, 2048),
    SparseDecodeCase(64, 1, 64, 2048),
    SparseDecodeCase(4, 1, 128, 2048),
    SparseDecodeCase(64, 1, 16, 2048),
)


def random_cases(count: int, seed: int) -> list[PrefillCase | DenseCase | SparseDecodeCase]:
    """The three kinds in turn, with log-uniform sizes, 16 to 128 heads and a top-k that FlashMLA takes."""
    source = random.Random(seed)

    def size(low: int, high: int) -> int:
        return round(math.exp(source.uniform(math.log(low), math.log(high))))

    def draw(kind: int) -> PrefillCase | DenseCase | SparseDecodeCase:
        heads, topk, queries = source.choice((16, 32, 64, 128)), 128 * size(2, 16), source.choice((1, 1, 2, 4))
        if kind == 0:
            return PrefillCase(size(64, 4096), size(4096, 65536), heads, topk)
        if kind == 1:
            return DenseCase(size(1, 128), queries, heads, size(512, 16384), ragged=True)
        return SparseDecodeCase(size(1, 128), queries, heads, topk)

    return [draw(i % 3) for i in range(count)]
