"""The example in docs/movement.md, and the benchmark's cases."""

import re
from pathlib import Path

import pytest
import torch

import cute_kernels as ck
from cute_kernels.bench import movement_cases
from cute_kernels.bench.movement_cases import GatherCase, PermuteCase, ScatterCase


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/movement.md").read_text(), re.S)
    names = {}
    exec(example, names)
    assert names["tokens"].sum() == 64 * 5.75


ROWS, INDEX = torch.randn(8, 8).bfloat16(), torch.arange(8).flip(0)


@pytest.mark.parametrize(
    ("case", "inputs"),
    [
        (PermuteCase((8, 8), (1, 0)), (ROWS,)),
        (GatherCase(8, 8, 8), (ROWS, INDEX)),
        (ScatterCase(8, 8, 8), (ROWS, INDEX, ROWS + 1)),
    ],
)
def test_a_wrong_result_is_not_timed(case, inputs):
    with ck.simulate("sm_90a"):
        case.check(case.ours, inputs, ours=True)
        with pytest.raises(AssertionError):
            case.check(lambda *args: case.ours(*args).roll(1, 0), inputs, ours=True)


def test_random_cases_follow_their_seed():
    cases = movement_cases.random_cases(50, 1)
    assert cases == movement_cases.random_cases(50, 1) != movement_cases.random_cases(50, 2)
    assert [case.name.split()[0] for case in cases] == ["permute"] * 50 + ["gather"] * 50 + ["scatter"] * 50
