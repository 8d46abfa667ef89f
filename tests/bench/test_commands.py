"""`python -m cute_kernels demo` and `bench`."""

import json
import sys

import pytest
import torch

from cute_kernels.__main__ import main
from cute_kernels.bench import gemm_cases, report, runner, sizes
from cute_kernels.bench.case import h100_floor
from cute_kernels.bench.runner import Row


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["cute_kernels", *words])
        main()
        return capsys.readouterr().out

    return run


def test_the_demo_says_when_it_simulates(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    text = command("demo")
    assert "simulates" in text
    assert "agrees with torch" in text


def test_bench_explains_that_it_needs_a_gpu(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        command("bench")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
@pytest.mark.parametrize("interface", ["graph", "eager", "compile"])
def test_bench_prints_json(command, interface):
    result = json.loads(command("bench", "gemm 1024x1024x1024", "--peers", "torch", "--through", interface, "--json"))
    assert [(row["name"], list(row["peers"])) for row in result["rows"]] == [("gemm 1024x1024x1024", ["torch"])]
    assert result["rows"][0]["peak_bytes"]["ours"] == 2 * 1024 * 1024


@pytest.mark.parametrize("ours", [True, False])
def test_a_wrong_result_is_not_timed(ours):
    case, inputs = gemm_cases.GemmCase(8, 8, 64), (torch.randn(8, 64).bfloat16(), torch.randn(64, 8).bfloat16())
    case.check(lambda a, b: a.float() @ b.float(), inputs, ours=ours)
    with pytest.raises(AssertionError):
        case.check(lambda a, b: a[:, 8:].float() @ b[8:].float(), inputs, ours=ours)


def test_random_cases_follow_their_seed_and_ranges():
    cases = gemm_cases.random_cases(200, 1)
    assert cases == gemm_cases.random_cases(200, 1) != gemm_cases.random_cases(200, 2)
    assert all(1 <= case.m <= 16384 for case in cases)
    assert all(size in range(64, 16385, 8) for case in cases for size in (case.n, case.k))


def test_the_table_gives_ratios_and_their_summary():
    lines = report.table([Row("x", 2.0, {"torch": 8.0}, 1.0), Row("y", 4.0, {"torch": 4.0, "other": 2.0}, None)])
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines.splitlines()[2:]] == [
        ["x", "2.00", "4.00×", "", "50%"],
        ["y", "4.00", "1.00×", "0.50×", ""],
        ["geometric mean", "", "2.00×", "0.50×", ""],
        ["worst", "", "1.00×", "0.50×", ""],
    ]


def test_the_memory_table_leaves_a_gap_for_a_missing_peer():
    rows = [Row("x", 1, {}, 1, peak_bytes={"ours": 10**6, "torch": 25 * 10**5}), Row("y", 1, {}, 1, 0, 0, {"ours": 0})]
    lines = report.memory_table(rows).splitlines()[2:]
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines] == [
        ["x", "1.00", "2.50"],
        ["y", "0.00", ""],
    ]


def test_large_cases_have_ten_times_the_usual_work():
    for tiny, usual, large in zip(*map(sizes.cases, sizes.SIZES), strict=True):
        assert h100_floor(tiny) < 1
        assert 9 < h100_floor(large) / h100_floor(usual) < 11


def test_a_size_replaces_the_standard_cases(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(runner, "run", lambda cases, *_: [Row(c.name, 1, {}, 1, 0, 0, {"ours": 0}) for c in cases])
    text = command("bench", "gather", "--size", "large", "--memory")
    assert text.count("gather 900000 of 1500000x1280") == 2
    assert "Peak memory" in text
