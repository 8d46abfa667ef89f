"""Each refusal names the argument."""

import pytest
import torch

import cute_kernels as ck
from cute_kernels import mla
from tests.mla.cases import Dense, Prefill, SparseDecode

PREFILL, DENSE, DECODE = Prefill(2, 4, 8, 10), Dense((5, 20), 1, 4, page_size=16), SparseDecode(2, 1, 4, 8, 1, 16)
SOME = torch.zeros(2, dtype=torch.int32)

REFUSALS = {
    "d_v is 256": (PREFILL, "d_v", 256),
    "sm_scale is -1": (PREFILL, "sm_scale", -1.0),
    "sm_scale is a NoneType": (PREFILL, "sm_scale", None),
    "q is a list": (PREFILL, "q", []),
    "q has dtype torch.float32": (PREFILL, "q", lambda q: q.float()),
    "q has 128 columns": (PREFILL, "q", lambda q: q[..., :128]),
    "q requires a gradient": (PREFILL, "q", lambda q: q.requires_grad_()),
    r"kv has shape \(10, 2, 576\); pass one of shape \[s_kv, 1, 576\]": (PREFILL, "kv", lambda x: x.expand(-1, 2, -1)),
    "kv holds 2147483648 keys": (PREFILL, "kv", lambda kv: kv[:1].expand(2**31, -1, -1)),
    "kv is on meta": (PREFILL, "kv", lambda kv: kv.to("meta")),
    "indices has dtype torch.int16": (PREFILL, "indices", lambda indices: indices.short()),
    "indices has room for": (PREFILL, "indices", lambda indices: indices[..., :1].expand(-1, -1, 2**30 + 1)),
    r"attn_sink has shape \(3,\)": (PREFILL, "attn_sink", torch.zeros(3)),
    r"topk_length has shape \(1,\)": (PREFILL, "topk_length", SOME[:1]),
    "k_cache has pages of 8 keys": (DENSE, "k_cache", lambda cache: cache[:, :8]),
    "k_cache has 3 heads and q has 4": (DENSE, "k_cache", lambda cache: cache.expand(-1, -1, 3, -1)),
    "k_cache has dtype torch.float16": (DENSE, "k_cache", lambda cache: cache.half()),
    "k_cache requires a gradient": (DENSE, "k_cache", lambda cache: cache.requires_grad_()),
    "block_table is a NoneType": (DENSE, "block_table", None),
    r"cache_seqlens has shape \(1,\)": (DENSE, "cache_seqlens", SOME[:1]),
    "softmax_scale is 0": (DENSE, "softmax_scale", 0.0),
    "is_fp8_kvcache is True and indices is None": (DENSE, "is_fp8_kvcache", True),
    "attn_sink is a Tensor, but only a call with indices": (DENSE, "attn_sink", torch.zeros(4)),
    "topk_length is a Tensor, but only a call with indices": (DENSE, "topk_length", SOME),
    "is_fp8_kvcache is False with indices": (DECODE, "is_fp8_kvcache", False),
    "causal is True with indices": (DECODE, "causal", True),
    "k_cache has 584 bytes": (DECODE, "k_cache", lambda cache: cache[..., :584]),
    "q has dtype torch.float16": (DECODE, "q", lambda q: q.half()),
    "extra_k_cache is a Tensor": (DECODE, "extra_k_cache", SOME),
    "extra_indices_in_kvcache is a Tensor": (DECODE, "extra_indices_in_kvcache", SOME),
    "extra_topk_length is a Tensor": (DECODE, "extra_topk_length", SOME),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    case, name, change = REFUSALS[message]
    arguments = case.arguments()
    arguments[name] = change(arguments[name]) if callable(change) else change
    with ck.simulate("sm_90a"), pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        case.run(**arguments)


@pytest.mark.parametrize(("message", "rest"), [("head_dim_v is 576", (576,)), ("num_splits is a", (512, None, SOME))])
def test_positional_refusal(message, rest):
    *tensors, _ = DENSE.arguments().values()
    with pytest.raises(ValueError, match=message):
        mla.flash_mla_with_kvcache(*tensors, *rest)


def test_a_gpu_without_a_kernel_is_named():
    with ck.simulate("sm_80"), pytest.raises(ValueError, match="q is on a GPU of architecture sm_80"):
        DENSE.check("cpu")
