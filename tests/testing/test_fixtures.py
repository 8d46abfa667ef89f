import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cute_kernels.runtime.device import device_of
from cute_kernels.testing.fixtures import Backend, fuzz


@pytest.mark.backends("sm_80", "sm_90a", sm_count=3)
@settings(max_examples=2, deadline=None)
@given(size=st.integers(0, 9))
def test_kernels_would_run_on_the_backend(backend, size):
    device = device_of(x=torch.empty(size, device=backend.device))
    assert device.arch == backend.arch
    assert (device.sm_count == 3) == backend.simulated


@pytest.mark.parametrize(("simulated", "count"), [(True, 3), (False, 7)])
def test_fuzz_runs_the_examples_of_each_kind(simulated, count):
    seen = []

    @fuzz(simulated=3, gpu=7, number=st.integers())
    def test(backend, number):
        seen.append(number)

    test(backend=Backend("sm_90a", simulated))
    assert len(seen) == count
