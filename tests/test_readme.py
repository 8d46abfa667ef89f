"""The README's example, and the links between the pages."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    names = {}
    exec(example, names)
    expected = torch.nn.functional.gelu(names["x"].double() @ names["weight"].double().T)
    torch.testing.assert_close(names["picked"], expected[[3, 0, 3]].bfloat16(), rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", prose):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
