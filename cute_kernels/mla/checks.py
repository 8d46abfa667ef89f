"""What the attention functions refuse. The checks also take the symbolic sizes of torch.compile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_kernels.mla.keys import RUN
from cute_kernels.mla.problem import KEY_WIDTH, QUANTISED_BYTES, VALUE_WIDTH
from cute_kernels.runtime.checks import check_tensor

_HALVES = (torch.bfloat16, torch.float16)
_BYTES = (torch.float8_e4m3fn, torch.uint8, torch.int8)
_INTEGERS = (torch.int32, torch.int64)
_MOST_KEYS = 2**30


def check_value_width(name: str, width: int) -> None:
    if width != VALUE_WIDTH:
        raise ValueError(f"{name} is {width!r}; pass {VALUE_WIDTH}, the only width of values")


def check_scale(name: str, scale: float) -> None:
    if not isinstance(scale, int | float | torch.SymFloat):
        raise TypeError(f"{name} is a {type(scale).__name__}; pass a Python float")
    if isinstance(scale, int | float) and not 1e-30 <= scale <= 1e30:
        raise ValueError(f"{name} is {scale}; pass a positive number from 1e-30 to 1e30")


def check_prefill(
    q: Tensor, kv: Tensor, indices: Tensor, attn_sink: Tensor | None, topk_length: Tensor | None, scale: float
) -> None:
    _check("q", q, _HALVES, ("s_q", "h_q", "d_qk"))
    tokens, heads, width = q.shape
    _check_width(q)
    _check("kv", kv, (q.dtype,), ("s_kv", 1, width))
    _check("indices", indices, _INTEGERS, (tokens, 1, "topk"))
    _check_options(attn_sink, heads, topk_length, tokens)
    _check_counts("kv", kv.shape[0], "indices", indices.shape[2])
    check_scale("sm_scale", scale)


def check_dense(
    q: Tensor, k_cache: Tensor, block_table: Tensor, cache_seqlens: Tensor, scale: float | None, causal: bool
) -> None:
    _check("q", q, _HALVES, ("batch", "s_q", "h_q", "d_qk"))
    batch, _, heads, width = q.shape
    _check_width(q)
    _check("k_cache", k_cache, (q.dtype,), ("pages", "page_size", "h_k", width))
    pages, page_size, kv_heads, _ = k_cache.shape
    if page_size == 0 or page_size % RUN:
        raise ValueError(f"k_cache has pages of {page_size} keys; use a multiple of {RUN}, such as 16, 32, 64 or 128")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k_cache has {kv_heads} heads and q has {heads}; give q a multiple of the cache's heads")
    _check("block_table", block_table, _INTEGERS, (batch, "pages of a request"))
    _check("cache_seqlens", cache_seqlens, _INTEGERS, (batch,))
    _check_counts("k_cache", pages * page_size, "block_table", block_table.shape[1] * page_size)
    if scale is not None:
        check_scale("softmax_scale", scale)


def check_sparse_decode(
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    attn_sink: Tensor | None,
    topk_length: Tensor | None,
    scale: float | None,
) -> None:
    _check("q", q, (torch.bfloat16,), ("batch", "s_q", "h_q", "d_qk"))
    batch, tokens, heads, width = q.shape
    _check("k_cache", k_cache, _BYTES, ("pages", "page_size", 1, "bytes of a key"))
    if k_cache.shape[3] != QUANTISED_BYTES or width != KEY_WIDTH:
        raise ValueError(
            f"k_cache has {k_cache.shape[3]} bytes for each key and q has {width} columns; the only fp8 format is that "
            f"of {QUANTISED_BYTES} bytes, for {KEY_WIDTH} columns"
        )
    _check("indices", indices, _INTEGERS, (batch, tokens, "topk"))
    _check_options(attn_sink, heads, topk_length, batch)
    _check_counts("k_cache", k_cache.shape[0] * k_cache.shape[1], "indices", indices.shape[2])
    if scale is not None:
        check_scale("softmax_scale", scale)


def _check(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: Sequence[int | str]) -> None:
    """A name in `shape` stands for any size."""
    check_tensor(name, tensor, dtypes)
    pairs = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != len(shape) or any(not isinstance(wanted, str) and size != wanted for size, wanted in pairs):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass one of shape [{', '.join(map(str, shape))}]")


def _check_width(q: Tensor) -> None:
    if q.shape[-1] != KEY_WIDTH and q.shape[-1] != VALUE_WIDTH:
        raise ValueError(f"q has {q.shape[-1]} columns; pass {KEY_WIDTH} or {VALUE_WIDTH}")


def _check_options(attn_sink: Tensor | None, heads: int, topk_length: Tensor | None, requests: int) -> None:
    if attn_sink is not None:
        _check("attn_sink", attn_sink, (torch.float32,), (heads,))
    if topk_length is not None:
        _check("topk_length", topk_length, _INTEGERS, (requests,))


def _check_counts(cache: str, slots: int, table: str, keys: int) -> None:
    if slots >= 2**31:
        raise ValueError(f"{cache} holds {slots} keys; pass a part of it with fewer than 2**31")
    if keys > _MOST_KEYS:
        raise ValueError(f"{table} has room for {keys} keys in each request; pass a part of it with at most 2**30")
