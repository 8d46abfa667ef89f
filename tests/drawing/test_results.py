"""`python -m cute_kernels chart`."""

import json
import sys
from xml.etree import ElementTree

import pytest

from cute_kernels.__main__ import main
from cute_kernels.bench.results import Results
from tests.drawing.support import words


def row(name, ours, flops=0, **peers):
    return {"name": name, "ours": ours, "peers": peers, "floor": None, "flops": flops, "nbytes": 10**6}


@pytest.fixture
def saved(tmp_path):
    def save(name, rows, gpu="NVIDIA H100 80GB HBM3"):
        (tmp_path / name).write_text(
            json.dumps({"gpu": gpu, "torch": "2.11.0+cu130", "through": "graph", "rows": rows})
        )
        return tmp_path / name

    return save


@pytest.fixture
def chart(monkeypatch, tmp_path):
    def run(*words, output="speed.svg"):
        monkeypatch.setattr(sys, "argv", ["cute_kernels", "chart", *map(str, words), "-o", str(tmp_path / output)])
        main()
        return tmp_path / output

    return run


def test_the_chart_has_each_ratio_and_each_familys_mean(saved, chart):
    first = saved("1.json", [row("gemm a", 9, torch=9), row("gemm <b>", 1, torch=8, quack=0.5), row("alone", 1)])
    second = saved("2.json", [row("gemm a", 2, torch=4), row("mla x", 1, flash=2)])
    root = ElementTree.parse(chart(first, second)).getroot()
    dots = {dot[0].text: float(dot.get("cx")) for dot in root.findall("{*}circle")[:2]}
    ticks = {text.text: float(text.get("x")) for text in root.findall("{*}text")[::-1] if text.get("text-anchor")}
    assert dots == {"gemm a: 2.00×": ticks["2×"], "gemm <b>: 8.00×": ticks["8×"]}
    assert [dot[0].text for dot in root.findall("{*}circle")[2:]] == [
        "gemm a: 2.00×",
        "gemm <b>: 0.50×",
        "mla x: 2.00×",
    ]
    means = [text.text for text in root.findall("{*}text") if text.get("text-anchor") == "end"]
    assert means == ["4.00×", "4.00×", "1.00×", "2.00×", "1.26×"]


def test_a_chart_of_a_hundred_rows_is_small(saved, chart):
    rows = [row(f"family{i % 12} 16384x16384x16384 float8_e4m3fn {i}", 1, torch=1 + i / 9) for i in range(100)]
    assert chart(saved("all.json", rows)).stat().st_size < 40_000


def test_the_roofline_puts_each_row_at_its_rate(saved, chart):
    path = saved("1.json", [row("gemm a", 2, flops=10**9, torch=4), row("permute b", 0.5)])
    picture = Results.load(path).draw()
    points = [{line.get_label(): line.get_xydata().tolist() for line in axes.lines} for axes in picture.figure.axes]
    assert (points[0]["bf16 GEMM"], points[1]["Permute"]) == ([[1000, 500]], [[1, 2]])
    assert "826 TFLOP/s, 3.02 TB/s" in words(picture)
    unknown = saved("2.json", [row("gemm a", 2, flops=10**9)], gpu="Another card")
    assert chart(unknown, "--roofline", output="roof.png").read_bytes().startswith(b"\x89PNG")


def test_wrong_inputs_are_explained(saved, chart, tmp_path):
    good, other = saved("1.json", [row("gemm a", 1, torch=1)]), saved("2.json", [], gpu="NVIDIA H200")
    (tmp_path / "table.md").write_text("| Case |")
    for files, output, message in [
        ([good, other], "a.svg", "one GPU"),
        ([other], "a.svg", "no row was timed beside a peer"),
        ([tmp_path / "table.md"], "a.svg", "is not what `bench --json` prints"),
        ([tmp_path / "missing.json"], "a.svg", "No such file"),
        ([good], "a.png", "end its name in .svg"),
    ]:
        with pytest.raises(SystemExit, match=message):
            chart(*files, output=output)
