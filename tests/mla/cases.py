"""Calls of the three kinds, compared with float64. Every slot that no query attends to holds NaN."""

from dataclasses import dataclass

import torch

from cute_kernels import mla
from cute_kernels.indexing import ceil_div
from cute_kernels.testing import assert_close, attention, random_values

ARCHS = ("sm_90a", "sm_100a")
BF16, FP16 = torch.bfloat16, torch.float16
JUNK = (-1, 2**31 - 1, -(2**31), -2)


class Case:
    """`arguments` are those of the reference, by name."""

    def on(self, device):
        return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in self.arguments().items()}

    def check(self, device, arguments=None):
        arguments = arguments or self.on(device)
        results = self.run(**arguments)
        for result, expected in zip(results, self.reference(**arguments), strict=True):
            assert result.is_contiguous()
            assert_close(result, expected)
        assert results[0].dtype == arguments["q"].dtype
        return results


def _queries(shape, dtype, seed):
    """Large enough that a few keys carry most of each row's weight, so that one wrong key shows."""
    return random_values(shape, dtype, seed=seed + 1) * 2


def _indices(shape, slots, invalid, lengths, seed):
    """Random slots, a fraction of them invalid, and which slots are attended."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randint(max(slots, 1), shape, generator=generator)
    junk = torch.tensor([*JUNK, slots])[torch.randint(len(JUNK) + 1, shape, generator=generator)]
    indices = indices.where(torch.rand(shape, generator=generator) >= invalid, junk)
    counted = (indices >= 0) & (indices < slots)
    if lengths is not None:
        counted &= torch.arange(shape[-1]) < torch.tensor(lengths).view(-1, 1, 1)
    attended = torch.zeros(slots, dtype=torch.bool)
    attended[indices[counted]] = True
    return indices.int(), attended


def _options(case):
    sink = random_values((case.heads,), torch.float32, seed=case.seed + 2) * 3 + 4
    sink[1::5], sink[2::7] = -torch.inf, torch.inf
    lengths = None if case.lengths is None else torch.tensor(case.lengths, dtype=torch.int32)
    return {"attn_sink": sink if case.sink else None, "topk_length": lengths}


@dataclass(frozen=True)
class Prefill(Case):
    tokens: int
    heads: int
    topk: int
    slots: int = 300
    width: int = 576
    dtype: torch.dtype = BF16
    invalid: float = 0.1
    lengths: tuple | None = None
    sink: bool = False
    seed: int = 0

    run = staticmethod(mla.flash_mla_sparse_fwd)
    reference = staticmethod(attention.sparse_prefill_reference)

    def arguments(self):
        indices, attended = _indices((self.tokens, 1, self.topk), self.slots, self.invalid, self.lengths, self.seed)
        kv = random_values((self.slots, 1, self.width), self.dtype, seed=self.seed)
        kv[~attended] = torch.nan
        q = _queries((self.tokens, self.heads, self.width), self.dtype, self.seed)
        return {"q": q, "kv": kv, "indices": indices, "sm_scale": 0.05, **_options(self)}


@dataclass(frozen=True)
class SparseDecode(Case):
    batch: int
    tokens: int
    heads: int
    topk: int
    pages: int = 5
    page_size: int = 64
    invalid: float = 0.1
    lengths: tuple | None = None
    sink: bool = False
    seed: int = 0

    reference = staticmethod(attention.sparse_decode_reference)

    @staticmethod
    def run(q, k_cache, **rest):
        return mla.flash_mla_with_kvcache(q, k_cache, None, None, 512, *mla.get_mla_metadata(), **rest)

    def arguments(self):
        slots, shape = self.pages * self.page_size, (self.batch, self.tokens, self.topk)
        indices, attended = _indices(shape, slots, self.invalid, self.lengths, self.seed)
        cache = attention.quantize_keys(random_values((slots, 576), BF16, seed=self.seed))
        cache.view(torch.float32)[:, 128:132] *= 0.5 + random_values((slots, 4), torch.float32).sigmoid()
        cache[~attended] = 0xFF
        q = _queries((self.batch, self.tokens, self.heads, 576), BF16, self.seed)
        cache = cache.view(self.pages, self.page_size, 1, 656)
        return {"q": q, "k_cache": cache, "indices": indices, **_options(self)}


@dataclass(frozen=True)
class Dense(Case):
    lengths: tuple
    tokens: int
    heads: int
    page_size: int = 64
    kv_heads: int = 1
    causal: bool = False
    width: int = 576
    dtype: torch.dtype = BF16
    padding: float = torch.nan
    seed: int = 0

    reference = staticmethod(attention.dense_decode_reference)

    @staticmethod
    def run(q, k_cache, block_table, cache_seqlens, **rest):
        return mla.flash_mla_with_kvcache(q, k_cache, block_table, cache_seqlens, 512, *mla.get_mla_metadata(), **rest)

    def arguments(self):
        """The pages are shuffled, and the table holds junk after each request's last."""
        counts, size = [ceil_div(length, self.page_size) for length in self.lengths], self.page_size
        order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(self.seed)).split(counts)
        cache = random_values((sum(counts), size, self.kv_heads, self.width), self.dtype, seed=self.seed)
        entries = max(counts, default=0) + 1
        table = torch.tensor([*JUNK, 0]).repeat(len(counts), entries)[:, :entries].int()
        for request, (length, pages) in enumerate(zip(self.lengths, order, strict=False)):
            table[request, : len(pages)] = pages
            if length % size:
                cache[pages[-1], length % size :] = self.padding
        q = _queries((len(counts), self.tokens, self.heads, self.width), self.dtype, self.seed)
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        return {"q": q, "k_cache": cache, "block_table": table, "cache_seqlens": lengths, "causal": self.causal}
