"""NVIDIA's compute-sanitizer finds no invalid access."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on the PATH")
@pytest.mark.parametrize("name", sorted(path.stem for path in Path(__file__).parent.glob("*workload.py")))
def test_memcheck_is_clean(name):
    python = [sys.executable, "-m", f"tests.sanitizer.{name}"]
    # Without torch's caching allocator, each tensor is an allocation of its own.
    result = subprocess.run(
        ["compute-sanitizer", "--report-api-errors", "no", "--kernel-name", "kns=ck_", *python],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    assert "all results are right" in result.stdout, result.stdout[-3000:] + result.stderr[-3000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout[:5000]
