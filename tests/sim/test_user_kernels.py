"""Kernels written in the DSL, as a user meets the simulator."""

import re
from pathlib import Path

import cutlass
import cutlass.cute as cute
import pytest
import torch

from cute_kernels import Launch
from cute_kernels.sim import Finding, simulate
from primitives import mbarrier, smem, tensor_map, threads, tma


@cute.kernel
def copy_tile(source: tensor_map.TensorMap, out: cute.Tensor, mistake: cutlass.Constexpr):
    tile, loaded = smem.tile(smem.dynamic(), source), mbarrier.at(smem.dynamic(source.nbytes))
    row = cute.arch.thread_idx()[0]
    if row == 0:
        mbarrier.init(loaded, 1)
        mbarrier.fence_init()
        mbarrier.arrive_expect(loaded, source.nbytes * (2 if mistake == "bytes" else 1))
        tma.load(tile, source, (0, 0), loaded)
    threads.sync()
    if cutlass.const_expr(mistake != "wait"):
        mbarrier.wait(loaded, 0)
    out[row] = tile[row, 5]


def copy_column(mistake):
    source, out = torch.arange(64 * 32.0).reshape(64, 32), torch.zeros(64)
    with simulate("sm_90a"):
        Launch(
            copy_tile,
            tensor_map.tiled(source, (32, 64), swizzle=128),
            out,
            mistake,
            grid=1,
            block=64,
            shared_bytes=16384,
        ).run()
    return torch.equal(out, source[:, 5])


def test_a_right_kernel_runs():
    assert copy_column(None)


@pytest.mark.parametrize(
    ("mistake", "lines"),
    [
        ("bytes", ["mbarrier.wait(loaded, 0)"]),
        ("wait", ["out[row] = tile[row, 5]", "tma.load(tile, source, (0, 0), loaded)"]),
    ],
)
def test_a_finding_quotes_the_python_lines(mistake, lines):
    with pytest.raises(Finding, match="copy_tile") as caught:
        copy_column(mistake)
    assert re.findall(rf"{re.escape(Path(__file__).name)}:\d+: (.*)", str(caught.value)) == lines


def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[2] / "docs" / "simulator.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
