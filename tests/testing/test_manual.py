"""The example in docs/testing.md."""

import re
from pathlib import Path

import cutlass.cute as cute
import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.testing import Guarded, assert_close, matmul_reference, random_values, strategies
from cute_kernels.testing.fixtures import fuzz


@cute.kernel
def matvec(a: cute.Tensor, x: cute.Tensor, y: cute.Tensor):
    row = cute.arch.block_idx()[0] * 128 + cute.arch.thread_idx()[0]
    if row < a.shape[0]:
        total = 0.0
        for k in range(a.shape[1]):
            total += a[row, k] * x[k]
        y[row] = total


@pytest.mark.backends("sm_80")
@fuzz(simulated=5, gpu=20, m=strategies.sizes(), k=strategies.sizes(maximum=70), choices=st.data())
def test_matvec(backend, m, k, choices):
    layout = choices.draw(strategies.layouts((m, k)))
    a = Guarded(layout, torch.float32, device=backend.device, values=random_values((m, k), torch.float32))
    x = random_values((k,), torch.float32, device=backend.device, seed=1)
    y = Guarded((m,), torch.float32, device=backend.device)
    ck.Launch(matvec, a.tensor, x, y.tensor, grid=-(-m // 128), block=128).run()
    assert_close(y.tensor, matmul_reference(a.tensor, x))
    y.check()


def test_the_manual_shows_this_example():
    manual = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    example = max(re.findall(r"```python\n(.*?)```", manual, re.DOTALL), key=len)
    assert "def test_matvec" in example
    assert example in Path(__file__).read_text()
