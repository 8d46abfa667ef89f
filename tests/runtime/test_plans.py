"""What a cached plan must not be reused for."""

import pytest
import torch
from torch.autograd import forward_ad

import cute_kernels as ck
from cute_kernels.gemm import call as gemm_call
from cute_kernels.gemm import eager as gemm_eager
from cute_kernels.movement import calls as movement_calls
from cute_kernels.movement import eager as movement_eager
from cute_kernels.runtime.device import Device, this_thread
from cute_kernels.runtime.launch import Prepared

every_op = pytest.mark.parametrize(
    "op",
    [lambda x: ck.gemm(x, x), lambda x: ck.chained_gemm(x, x, x), lambda x: ck.permute(x, (1, 0))],
    ids=["gemm", "chained_gemm", "permute"],
)


@every_op
def test_a_freed_tensor_is_refused(backend, op):
    x = torch.ones(8, 8, dtype=torch.bfloat16, device=backend.device)
    op(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"shape \(8, 8\) has no memory"):
        op(x)


@every_op
def test_a_tangent_is_refused_and_not_dropped(backend, op):
    x = torch.ones(8, 8, dtype=torch.bfloat16, device=backend.device)
    op(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivatives"):
        op(forward_ad.make_dual(x, x))


@pytest.fixture
def launched(monkeypatch):
    """Plans as for a GPU but on CPU tensors, with launches that only note their table of numbers and addresses."""
    log, device = [], Device("sm_90a", 132, torch.empty(0))

    def prepare(launch, _):
        return Prepared(None, None, lambda *addresses: log.append((launch.program, launch._numbers, addresses)))

    monkeypatch.setattr(ck.Launch, "prepare", prepare)
    monkeypatch.setattr(this_thread, "has_context", True)
    for module in (gemm_call, movement_calls):
        monkeypatch.setattr(module, "device_of", lambda **_: device)
    for module, name in ((gemm_eager, "_usual"), (movement_eager, "_usual_scatters")):
        monkeypatch.setattr(module, name, {})
        monkeypatch.setattr(module, "_calls", {})
    return log


@pytest.mark.parametrize("op", ["gemm", "scatter"])
def test_a_repeated_call_launches_what_its_first_one_did(launched, op):
    pool, index, out = torch.zeros(2, 8200).bfloat16(), torch.arange(64), torch.zeros(64, 64).bfloat16()
    square = pool[0, :4096].view(64, 64)
    views = [square, square.T, pool[0, 1:4097].view(64, 64), pool[0, :8192].view(64, 128)[:, 64:], out]
    given = {tensor.data_ptr() for tensor in (*views, index)}
    records = []
    for x in views * 2:
        launched.clear()
        ck.gemm(x, square) if op == "gemm" else ck.scatter_add_rows(out, index, x)
        records.append([(*form, [at if at in given else None for at in addresses]) for *form, addresses in launched])
    assert records[: len(views)] == records[len(views) :]
    assert all(records.count(record) == 2 for record in records)
    (variants,) = (gemm_eager._usual if op == "gemm" else movement_eager._usual_scatters).values()
    assert len(variants) == 3
