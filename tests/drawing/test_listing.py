"""What a compiled kernel shows of itself."""

import re

import cutlass.cute as cute
import pytest
import torch
from cuda.bindings import driver
from cutlass import Float32

import cute_kernels as ck
from cute_kernels import listing as listing_module
from cute_kernels.listing import listings
from examples import hopper_gemm


@cute.kernel
def looks_up(values: cute.Tensor):
    """Registers cannot be indexed at run time, so the table goes on the stack."""
    table = cute.make_rmem_tensor(64, Float32)
    for i in range(values.shape[0]):
        table[i] = values[i]
    values[0] = table[cute.arch.thread_idx()[0]]


@pytest.fixture
def example():
    a = torch.empty(300, 64, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
    (listing,) = listings(hopper_gemm.gemm, a, a[:296], arch="sm_90a", sm_count=4)
    return listing


def test_a_listing_has_the_code_and_what_it_takes(example):
    assert (example.grid, example.shared_bytes, example.local_bytes) == ((4, 1, 1), 230_400, 0)
    assert "wgmma.mma_async" in example.ptx
    assert sum(count for opcode, count in example.opcodes.items() if opcode.startswith("HGMMA.64x256x16")) >= 4
    assert 128 < max(map(int, re.findall(r"\bR(\d+)", example.sass))) < example.registers <= 255
    assert all(part in example._repr_html_() for part in (f">{example.registers}</td>", "HGMMA", "wgmma.fence"))


@pytest.mark.backends(simulated=False)
def test_the_driver_agrees(backend, example):
    _, module = driver.cuModuleLoadData(example.cubin)
    _, function = driver.cuModuleGetFunction(module, re.search(r"\.entry (\w+)", example.ptx)[1].encode())
    _, registers = driver.cuFuncGetAttribute(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS, function)
    driver.cuModuleUnload(module)
    assert registers == example.registers


def test_a_stack_shows_and_only_the_sass_needs_nvdisasm(monkeypatch):
    listing = ck.Launch(looks_up, torch.zeros(64), grid=1, block=32).listing("sm_80")
    assert listing.local_bytes >= 256
    assert listing.shared_bytes == 0
    monkeypatch.setattr(listing_module.metadata, "files", lambda name: None)
    monkeypatch.setenv("PATH", "")
    assert f"spills and stack {listing.local_bytes} bytes" in repr(listing)
    assert "needs nvdisasm" in listing._repr_html_()


def test_every_launch_of_an_op_is_listed_and_none_runs():
    a, out = torch.ones(16, 65).bfloat16(), torch.zeros(16, 16).bfloat16()
    with ck.simulate("sm_80") as simulation:
        found = listings(ck.gemm, a, a.T, out=out, config=ck.GemmConfig(ck.Tiling(64, 16, 32, "multistage")))
    assert [(each.name, each.arch) for each in found] == [("repack", "sm_80"), ("multistage_gemm", "sm_80")]
    assert not simulation.launches
    assert not out.any()
