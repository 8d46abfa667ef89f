"""The example in docs/conv.md."""

import re
from pathlib import Path

from cute_kernels.testing import assert_equal
from tests.conv.support import torchs


def test_the_examples_run():
    manual, names = (Path(__file__).parents[2] / "docs" / "conv.md").read_text(), {}
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert_equal(names["y"], torchs(names["x"], names["weight"], names["bias"], 2, 1).relu())
