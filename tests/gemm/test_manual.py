"""The examples in docs/gemm.md."""

import re
from pathlib import Path

import pytest

from cute_kernels.testing import assert_close, chained_reference, matmul_reference


@pytest.mark.backends("sm_89")
def test_the_examples_run(backend):
    manual, names = (Path(__file__).parents[2] / "docs" / "gemm.md").read_text(), {"device": backend.device}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    x, weight = names["x"], names["weight"]
    assert_close(names["y"], matmul_reference(x, weight.T))
    assert_close(names["z"], chained_reference(x, weight.T, weight, "relu"))
