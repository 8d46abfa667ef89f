"""Attention with junk in its tables, on tensors that fill their allocations exactly."""

import contextlib

import cute_kernels as ck
from tests.mla.test_cases import CASES
from tests.sanitizer.workload import DEVICE

if __name__ == "__main__":
    with contextlib.nullcontext() if DEVICE == "cuda" else ck.simulate("sm_90a", sm_count=4):
        for case in CASES.values():
            case.check(DEVICE)
    print("all results are right")
