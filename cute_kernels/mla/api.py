"""FlashMLA's three functions, eagerly and under torch.compile."""

from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from cute_kernels.mla import calls, checks
from cute_kernels.runtime.checks import refuse_gradients


class FlashMLASchedMeta:
    """Holds nothing: the kernels divide their work from the lengths at every call, so any calls may share one."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The `tile_scheduler_metadata` and `num_splits` of `flash_mla_with_kvcache`. The arguments are ignored."""
    return FlashMLASchedMeta(), None


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention of each token to the keys that it names. Returns `(out, max_logits, lse)`.

    `q` is [s_q, h_q, d_qk] and `kv` [s_kv, 1, d_qk], with d_qk 576 or 512; a key's first 512 columns are its value.
    `indices` is [s_q, 1, topk], and those outside `kv` are ignored, as are those after `topk_length` [s_q].
    `attn_sink` [h_q] multiplies `out` by `sigmoid(lse - attn_sink)`.

    `out` is [s_q, h_q, 512]. The others are float32 [s_q, h_q], over the scaled scores and in natural units. A row
    without keys gives 0, -inf and +inf.
    """
    checks.check_value_width("d_v", d_v)
    _refuse_gradients("ck.mla.flash_mla_sparse_fwd", q=q, kv=kv, attn_sink=attn_sink)
    run = calls.prefill if is_compiling() else calls.PREFILL.run
    out, max_logits, lse = run(q, kv, indices, attn_sink, topk_length, sm_scale)
    return out, max_logits, lse


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | None = None,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: None = None,
    extra_indices_in_kvcache: None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of `q` [batch, s_q, h_q, d_qk] to a paged cache. Returns `(out, lse)`.

    Without `indices`, `k_cache` is [pages, page_size, h_k, d_qk] in the type of `q`. A request has the first
    `cache_seqlens` [batch] keys of its pages in `block_table` [batch, any]. If `causal`, the last token sees them all
    and each earlier one a key fewer.

    With `indices` [batch, s_q, topk], which hold `page * page_size + row`, `k_cache` is the fp8 cache
    [pages, page_size, 1, 656]. `attn_sink` and `topk_length` [batch] are then as in `flash_mla_sparse_fwd`.

    `out` is [batch, s_q, h_q, 512] and `lse` float32 [batch, h_q, s_q]. `softmax_scale` defaults to `d_qk ** -0.5`.
    """
    checks.check_value_width("head_dim_v", head_dim_v)
    _refuse("the work is divided at every call", num_splits=num_splits)
    _refuse(
        "a second cache is not supported",
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
    )
    _refuse_gradients("ck.mla.flash_mla_with_kvcache", q=q, k_cache=k_cache, attn_sink=attn_sink)
    if indices is None:
        if is_fp8_kvcache:
            raise ValueError("is_fp8_kvcache is True and indices is None; pass indices, or a 16-bit cache and False")
        _refuse("only a call with indices takes it", attn_sink=attn_sink, topk_length=topk_length)
        run = calls.dense if is_compiling() else calls.DENSE.run
        out, lse = run(q, k_cache, block_table, cache_seqlens, softmax_scale, bool(causal))
        return out, lse
    if is_fp8_kvcache is not None and not is_fp8_kvcache:
        raise ValueError("is_fp8_kvcache is False with indices; pass the fp8 cache, or call flash_mla_sparse_fwd")
    if causal:
        raise ValueError("causal is True with indices; pass False, and leave the later keys out of indices")
    run = calls.sparse_decode if is_compiling() else calls.SPARSE_DECODE.run
    out, lse = run(q, k_cache, indices, attn_sink, topk_length, softmax_scale)
    return out, lse


def _refuse(reason: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is a {type(value).__name__}, but {reason}; pass None")


def _refuse_gradients(op: str, **arguments: object) -> None:
    """What is no tensor is left for the checks to name."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.requires_grad:
            refuse_gradients(op, **{name: value})
