"""Every route of a convolution, on tensors that fill their allocations exactly."""

import contextlib

import cute_kernels as ck
from tests.conv.support import check, forced, operands
from tests.conv.test_routes import HOPPER
from tests.sanitizer.workload import DEVICE

if __name__ == "__main__":
    with contextlib.nullcontext() if DEVICE == "cuda" else ck.simulate("sm_90a", sm_count=2):
        for route, (shape, filters, taps, last, options) in HOPPER.values():
            with forced(route):
                check(*(tensor.clone() for tensor in operands(shape, filters, taps, DEVICE, last=last)), **options)
    print("all results are right")
