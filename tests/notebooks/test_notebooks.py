"""Every notebook runs in a Jupyter kernel of this Python: on the GPU if there is one, and otherwise simulated."""

import json
import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
BENCHMARK_PROGRESS = re.compile(r"\[\d+/\d+\] ")

# Each notebook's least number of pictures, and some of what it prints.
EXPECTED = {
    "1-tour": (2, "hopper_gemm"),
    "2-tma": (6, "(1, 1) [1, 2, 3"),
    "3-wgmma": (3, "HGMMA.64x64x16"),
    "4-tensor-memory": (4, "UTCHMMA"),
    "5-debugging": (3, "the ring's empty barrier at shared address"),
    "6-fuzzing": (1, "n=36"),
}


def execute(notebook, folder):
    """All the outputs. A cell that raises, or that writes to stderr, fails."""
    nbclient = pytest.importorskip("nbclient", reason="needs nbclient, from the test extra")
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    # With no folders to search, "python3" is this interpreter and not one that the user has registered.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs, transport="ipc", ip=f"{folder}/k")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    client = nbclient.NotebookClient(notebook, km=manager, startup_timeout=300, timeout=600)
    client.execute(cwd=folder, env=os.environ | {"PYTHONPATH": path}, cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    stderr = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert [line for line in stderr.splitlines() if not BENCHMARK_PROGRESS.match(line)] == []
    assert [output.evalue for output in outputs if output.output_type == "error"] == []
    return outputs


def edited(notebook):
    """The cell with the first kernel, run again as if someone had changed one of its lines."""
    cell = next(cell for cell in notebook.cells if "out[i] = flat[i]" in cell.source)
    source = cell.source.replace("= flat[i]", "= -flat[i]").replace(".equal(x[", ".equal(-x[")
    return type(cell)(cell, source=source, id="edited")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_draws(path, tmp_path_factory):
    notebook = pytest.importorskip("nbformat", reason="needs nbformat, from the test extra").read(path, as_version=4)
    if path.stem == "2-tma":
        notebook.cells.append(edited(notebook))
    outputs, (pictures, text) = execute(notebook, tmp_path_factory.mktemp("k")), EXPECTED[path.stem]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= pictures
    assert text in json.dumps(outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_without_outputs(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
