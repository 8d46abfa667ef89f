"""The examples in docs/notebooks.md."""

import re
from pathlib import Path

from tests.drawing.support import is_whole, pixels


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    manual, names = (Path(__file__).parents[2] / "docs" / "notebooks.md").read_text(), {}
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert (names["y"] == 200).all()
    assert all(is_whole(pixels(picture)) for picture in names["pictures"].values())
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    assert "hopper_gemm" in capsys.readouterr().out
