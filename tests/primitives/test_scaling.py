"""Scaling fp8 values, and testing a barrier."""

import cutlass.cute as cute
import torch
from cutlass import Int32

from cute_kernels.testing import Guarded, assert_equal
from primitives import mbarrier, packed, threads
from tests.primitives.support import barrier, fetch, piece, run, set_up_barriers, thread


@cute.kernel
def scale_bytes(words, scales, out):
    piece(out, thread(), 8).store(packed.scale_e4m3(fetch(words, thread(), 2), scales[thread()]))


def test_every_e4m3_value_is_scaled(backend):
    values = torch.arange(256, dtype=torch.uint8, device=backend.device).repeat(4)
    scales = torch.tensor([1.0, -0.3, 1e-20, 1e30], device=backend.device).bfloat16().repeat_interleave(32)
    out = Guarded((1024,), torch.bfloat16, device=backend.device)
    run(scale_bytes, values.view(torch.int32), scales, out.tensor)
    assert_equal(out.tensor, values.view(torch.float8_e4m3fn).double() * scales.repeat_interleave(8))


@cute.kernel
def look_before_and_after(out):
    set_up_barriers(1, 32)
    out[0], out[1] = Int32(mbarrier.test(barrier(), 0)), Int32(mbarrier.test(barrier(), 1))
    threads.sync()
    mbarrier.arrive(barrier())
    mbarrier.wait(barrier(), 0)
    out[2], out[3] = Int32(mbarrier.test(barrier(), 0)), Int32(mbarrier.test(barrier(), 1))


def test_a_barrier_is_tested_without_waiting(backend):
    out = Guarded((4,), torch.int32, device=backend.device)
    run(look_before_and_after, out.tensor, block=32)
    assert out.tensor.tolist() == [0, 1, 1, 0]
