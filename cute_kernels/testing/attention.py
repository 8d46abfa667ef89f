"""Float64 references for `ck.mla`, with the error that a kernel may make, and the fp8 cache's format in torch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cute_kernels.mla.problem import ROPE_OFFSET, SCALE_GROUP, SCALES_OFFSET, VALUE_WIDTH
from cute_kernels.testing.compare import Reference, matmul_reference


class Attended(NamedTuple):
    out: Reference
    max_logits: Reference
    lse: Reference


def attention_reference(q: Tensor, keys: Tensor, seen: Tensor, scale: float, sink: Tensor | None = None) -> Attended:
    """Rows `q` [..., rows, d] attend to those of `keys` [..., n, d] that `seen` [..., rows or 1, n] marks.

    The error allows for the float32 scores, for rounding the weights to the type of `q`, and for one more such
    rounding of partial outputs.
    """
    keys = torch.nn.functional.pad(keys.where(seen.any(-2)[..., None], 0), (0, 0, 0, 1))
    seen, limits = torch.nn.functional.pad(seen, (0, 1)), torch.finfo(q.dtype)
    products = matmul_reference(q, keys.mT).times(scale)
    scores = products.value.where(seen, -math.inf)
    slack = torch.as_tensor(products.error).where(seen, 0).amax(-1) + 2**-20
    peak, lse = scores.amax(-1), scores.logsumexp(-1)
    lse = lse.where(peak != -math.inf, math.inf)
    weights, values = (scores - lse[..., None]).exp(), keys[..., :VALUE_WIDTH].double()
    relative = limits.eps + 2 * slack[..., None] + keys.shape[-2] * 2**-24
    error = (relative * weights + limits.eps * limits.smallest_normal * seen) @ values.abs()
    gate = 1.0 if sink is None else (lse - sink.double()).sigmoid().where(peak != -math.inf, 0)[..., None]
    return Attended(
        Reference(gate * (weights @ values), gate * error + 1e-30),
        Reference(peak, slack),
        Reference(lse, slack + keys.shape[-2] * 2**-24),
    )


def sparse_prefill_reference(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> Attended:
    """The results of `flash_mla_sparse_fwd`."""
    keys, seen = _gathered(kv[:, 0], indices[:, 0], None if topk_length is None else topk_length[:, None])
    return attention_reference(q, keys, seen[:, None], sm_scale, attn_sink)


def sparse_decode_reference(
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    softmax_scale: float | None = None,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Reference, Reference]:
    """The results of `flash_mla_with_kvcache` with `indices`."""
    slots = k_cache.view(torch.uint8).flatten(0, 2)
    keys, seen = _gathered(slots, indices, None if topk_length is None else topk_length[:, None, None])
    scale = softmax_scale or q.shape[-1] ** -0.5
    out, _, lse = attention_reference(q, dequantize_keys(keys), seen[:, :, None], scale, attn_sink)
    return out, Reference(lse.value.mT, torch.as_tensor(lse.error).mT)


def dense_decode_reference(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> tuple[Reference, Reference]:
    """The results of `flash_mla_with_kvcache` without `indices`."""
    (_, tokens, heads, width), (_, page_size, kv_heads, _) = q.shape, k_cache.shape
    pages, named = _gathered(k_cache, block_table, None)
    keys, named = pages.flatten(1, 2).transpose(1, 2), named.repeat_interleave(page_size, 1)
    hidden = torch.arange(tokens - 1, -1, -1, device=q.device).repeat_interleave(heads // kv_heads) * causal
    visible = cache_seqlens.clamp(0, named.shape[1])[:, None] - hidden
    seen = named[:, None] & (torch.arange(named.shape[1], device=q.device) < visible[..., None])
    rows = q.unflatten(2, (kv_heads, heads // kv_heads)).transpose(1, 2).flatten(2, 3)
    out, _, lse = attention_reference(rows, keys, seen[:, None], softmax_scale or width**-0.5)

    def by_token(x: Tensor | float) -> Tensor:
        return torch.as_tensor(x).unflatten(2, (tokens, heads // kv_heads)).transpose(1, 2).flatten(2, 3)

    return Reference(by_token(out.value), by_token(out.error)), Reference(
        by_token(lse.value).mT, by_token(lse.error).mT
    )


def quantize_keys(keys: Tensor) -> Tensor:
    """Keys [..., 576] as the bytes [..., 656] of the fp8 cache, with scales that are powers of two."""
    groups = keys[..., :VALUE_WIDTH].float().unflatten(-1, (-1, SCALE_GROUP))
    scales = (groups.abs().amax(-1).clamp(min=1e-4) / 448).log2().ceil().exp2()
    values = (groups / scales[..., None]).flatten(-2).to(torch.float8_e4m3fn)
    parts = values, scales, keys[..., VALUE_WIDTH:].bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)


def dequantize_keys(cache: Tensor) -> Tensor:
    """The bfloat16 keys [..., 576] that the kernels make of bytes [..., 656]. Each scale is rounded to bfloat16."""
    parts = cache.view(torch.uint8).tensor_split((SCALES_OFFSET, ROPE_OFFSET), -1)
    types = torch.float8_e4m3fn, torch.float32, torch.bfloat16
    values, scales, rope = (
        part.flatten().clone().view(dtype).view(*part.shape[:-1], part.shape[-1] // dtype.itemsize).bfloat16()
        for part, dtype in zip(parts, types, strict=True)
    )
    return torch.cat([values * scales.repeat_interleave(SCALE_GROUP, -1), rope], -1)


def _gathered(rows: Tensor, table: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows that a table names, and which of its entries name one."""
    named = (table >= 0) & (table < len(rows))
    if lengths is not None:
        named &= torch.arange(table.shape[-1], device=table.device) < lengths
    rows = rows if len(rows) else rows.new_zeros(1, *rows.shape[1:])
    return rows[table.where(named, 0)], named
