"""`python -m cute_kernels doctor`."""

import argparse
import os
import subprocess
import sys
import threading

import pytest
import torch

from cute_kernels import doctor


def run_doctor(*options):
    command = [sys.executable, "-m", "cute_kernels", "doctor", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.backends("sm_80")
def test_the_report_names_the_setting_and_checks_each_op(backend):
    result = run_doctor(*["--simulate", "sm_100a"] * backend.simulated)
    assert result.returncode == 0, result.stdout + result.stderr
    lines = [line.split() for line in result.stdout.splitlines() if line]
    assert {"python", "torch", "nvidia-cutlass-dsl", "GPU", "cache"} <= {line[0] for line in lines}
    assert all([op, "ok"] in lines for op in ("gemm", "chained_gemm", "permute", "gather_rows", "scatter_add_rows"))
    assert ("not run on hardware" if backend.simulated else torch.cuda.get_device_name()) in result.stdout


def hang(device):
    threading.Event().wait()


def crash(device):
    os._exit(1)


def test_a_hang_a_crash_and_an_error_are_reported_and_the_rest_still_run():
    checks = {"hangs": hang, "crashes": crash, "raises": int, "passes": len}
    outcomes = dict(doctor.outcomes(checks, "sm_90a", 1))
    assert outcomes == {
        "hangs": "FAILED: no result within 1 s",
        "crashes": "FAILED: the process crashed",
        "raises": "FAILED: ValueError: invalid literal for int() with base 10: 'cpu'",
        "passes": "ok",
    }


def test_a_failure_sets_the_exit_status_and_an_unwritable_cache_is_named(monkeypatch, capsys, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUTE_KERNELS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(doctor, "outcomes", lambda checks, *_: [(name, "FAILED") for name in checks])
    with pytest.raises(SystemExit, match="1"):
        doctor.run(argparse.Namespace(simulate="sm_80", timeout=1))
    text = capsys.readouterr().out
    assert "cannot be written" in text
    assert f"0 of {text.count('FAILED')} checks passed" in text
