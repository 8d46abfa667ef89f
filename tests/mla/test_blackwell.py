"""What only the Blackwell kernel has: sums that are scaled late, halves of keys, and its machine code."""

import pytest
import torch

from cute_kernels.listing import listings
from tests.mla.cases import FP16, Dense, Prefill, SparseDecode

on_blackwell = pytest.mark.backends("sm_100a", sm_count=2)


@on_blackwell
@pytest.mark.parametrize(
    "case", [Dense((384, 384), 1, 40), Dense((384,), 1, 128, width=512, dtype=FP16)], ids=["one block", "a pair"]
)
def test_peaks_that_rise_by_more_or_less_than_the_slack(backend, case):
    """Each block of keys scores above the one before, by 0 to 13 powers of two, depending on the head."""
    arguments = case.on(backend.device)
    pages = arguments["block_table"][:, :6].long()
    arguments["k_cache"][pages, ..., 0] = 8 * torch.arange(6, device=backend.device).to(case.dtype).view(6, 1, 1)
    arguments["q"][..., 0] = torch.linspace(0, 26, case.heads)
    case.check(backend.device, arguments)


@on_blackwell
@pytest.mark.parametrize("heads", [2, 65])
def test_short_pieces_lap_every_ring(backend, heads):
    Prefill(12, heads, 130, lengths=(1, 0, 130) * 4, sink=True).check(backend.device)


KERNELS = {
    "paged": ("sm_100a", Dense((64,), 1, 16), {"UTMALDG.5D", "UTCHMMA.WS", "UTCCP.T.S"}),
    "gathered pair": ("sm_103a", Prefill(1, 128, 64), {"UTMALDG.2D.GATHER4", "UTCHMMA.2CTA", "UTCCP.T.S.2CTA"}),
    "fp8 pair": ("sm_100a", SparseDecode(1, 1, 128, 64), {"STAS.128", "UTCHMMA.2CTA"}),
}


@pytest.mark.parametrize("name", KERNELS)
def test_it_assembles_without_spills(name):
    arch, case, opcodes = KERNELS[name]
    kernel = listings(case.run, arch=arch, sm_count=148, **case.arguments())[0]
    assert kernel.local_bytes == 0
    assert opcodes <= set(kernel.opcodes)
