"""Fit the grouped GEMM's timing model to measurements. Needs the `tune` extra.

python tools/tune_grouped.py measure times.jsonl --seconds 60     on the GPU; adds to the file
python tools/tune_grouped.py fit times.jsonl                      prints grouped.timing_model.Constants
"""

import argparse
import json
import time
from dataclasses import asdict, astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from cute_kernels import GemmConfig
from cute_kernels.bench import timing
from cute_kernels.bench.case import h100_floor
from cute_kernels.bench.grouped_cases import STANDARD, GroupedCase, random_cases
from cute_kernels.gemm.grouped import choice
from cute_kernels.gemm.grouped.timing_model import Constants, Menu, Workload

SM_COUNT = 132


def workload(case: GroupedCase) -> Workload:
    gated, fp8 = case.kind == "gathered swiglu", case.kind.startswith("fp8")
    sizes = (case.groups, case.groups * case.rows, case.n, case.k / (1 + fp8))
    return Workload(*sizes, 2 - gated, case.kind == "along k", gated, gated, fp8)


def timed(case: GroupedCase, count: int = 8, rounds: int = 3) -> str:
    """A line of the file: the times of the configurations that the model likes best."""
    work, sets, floor = workload(case), case.inputs()[:24], h100_floor(case)
    menu, pool = choice.menu_for(work, SM_COUNT), torch.cuda.graph_pool_handle()
    configs = [menu.entries[i] for i in np.argsort(menu.microseconds(work, Constants()))]
    configs = [c for c in configs if not (work.gathered and c.tiling.swap and c.tiling.warpgroup_rows < 128)][:count]
    calls = max(1, min(len(sets), round(600 / floor)))
    replays = [timing.Replay(partial(case.ours, config=config), sets, calls, pool) for config in configs]
    times = np.zeros((rounds, len(replays)))
    for place in np.ndindex(times.shape):
        time.sleep(min(timing.IDLE_SECONDS, 1e-5 * floor))
        times[place] = timing.microseconds(replays[place[1]], hide_submission=True) / calls
    return json.dumps([asdict(case), [config.to_numbers() for config in configs], times.min(0).tolist()])


def measure(path: Path, seconds: float, seed: int) -> None:
    end = time.monotonic() + seconds
    with torch.cuda.stream(torch.cuda.Stream()), path.open("a") as file:
        for case in (*STANDARD, *random_cases(5000, seed)):
            if time.monotonic() < end:
                print(timed(case), file=file, flush=True)


def fit(path: Path) -> None:
    """Least squares on log time, weighted towards long cases, their fast configurations, and the order of those."""
    from scipy.optimize import least_squares

    records, start = [], np.log(astuple(Constants()))
    for fields, numbers, times in map(json.loads, path.read_text().splitlines()):
        work = workload(case := GroupedCase(**fields))
        menu = Menu([GemmConfig.from_numbers(config) for config in numbers], SM_COUNT, work.promoted)
        records.append((work, replace(work, unevenness=case.spread / 3**0.5), menu, np.array(times)))

    def residuals(x: np.ndarray) -> np.ndarray:
        parts = [0.1 * (x - start)]
        for _, actual, menu, times in records:
            error, weight = np.log(menu.microseconds(actual, Constants(*np.exp(x))) / times), (times.min() / times) ** 6
            shared = np.average(error, weights=weight)
            parts += [(error - shared) * np.sqrt(weight * (1 + times.min() / 50)), [0.7 * shared]]
        return np.concatenate(parts)

    fitted = Constants(*np.exp(least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=15).x))
    for name, value in asdict(fitted).items():
        print(f"    {name}: float = {value:.3g}")
    losses = [times[menu.microseconds(work, fitted).argmin()] / times.min() for work, _, menu, times in records]
    print(f"# {len(records)} cases; the model's choice takes {np.mean(losses):.3f} of the best time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=("measure", "fit"))
    parser.add_argument("path", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    fit(options.path) if options.step == "fit" else measure(options.path, options.seconds, options.seed)
