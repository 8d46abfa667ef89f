"""Fit the Hopper GEMM's timing model to measurements, and pick its menus of tilings. Needs the `tune` extra.

python tools/tune_gemm.py measure times.json --seconds 120     on the GPU
python tools/tune_gemm.py fit times.json                       prints timing_model.Constants
python tools/tune_gemm.py menus                                prints menus.MENUS, from the current constants
"""

import argparse
import json
import random
import time
from dataclasses import asdict, astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from cute_kernels import GemmConfig, Tiling, gemm
from cute_kernels.bench import timing
from cute_kernels.bench.case import h100_floor
from cute_kernels.bench.gemm_cases import STANDARD, GemmCase, random_cases
from cute_kernels.gemm import cost, menus, shapes
from cute_kernels.gemm.timing_model import Configs, Constants, Shape, microseconds
from cute_kernels.runtime.plans import fresh_view

SM_COUNT = 132
# What the start of a short graph adds to its time, in microseconds.
GRAPH_START = 3
CANDIDATES = [
    Tiling(rows, cols, depth, schedule, swap)
    for rows, depth, schedule, swap, widths in [
        (64, 256, "cooperative", True, (8, 16, 32)),
        (64, 128, "cooperative", True, (16, 32, 48, 64, 80, 96, 128)),
        (64, 64, "cooperative", True, (128, 160, 192)),
        (128, 128, "cooperative", True, (16, 32, 48, 64)),
        (128, 64, "cooperative", True, (80, 96, 112, 144, 160)),
        (128, 64, "overlapped", True, (176, 192, 208, 224, 256)),
        (192, 64, "cooperative", True, (96, 144)),
        (64, 128, "cooperative", False, (16, 32, 48, 64, 96, 128)),
        (64, 64, "cooperative", False, (192, 256)),
        (128, 128, "cooperative", False, (32, 48, 64)),
        (128, 64, "cooperative", False, (80, 96, 112, 128, 144)),
        (128, 64, "overlapped", False, (160, 176, 192, 208, 224, 240, 256)),
        (128, 64, "pingpong", False, (128, 144, 160, 176, 192, 208)),
        (256, 64, "overlapped", False, (128,)),
        (256, 64, "cooperative", False, (160, 192, 208)),
        (128, 64, "cooperative", False, (256,)),
        (192, 64, "cooperative", False, (96, 128, 144, 192)),
    ]
    for cols in widths
]

# The model is good to a few percent. These won by less than that in the benchmark, so their menus keep them.
LARGEST = [Tiling(128, 256, schedule="overlapped"), Tiling(256, 192)]
KEPT = {
    1280: [Tiling(64, 128, 128)],
    4608: [
        Tiling(64, 16, 256, swap=True),
        *(Tiling(128, cols, schedule="pingpong") for cols in (128, 208)),
        LARGEST[0],
        Tiling(256, 208),
    ],
    9216: [Tiling(64, 128, swap=True), *LARGEST],
    2**31: [Tiling(64, 16, 256, swap=True), *LARGEST],
}


def shape_of(case: GemmCase) -> Shape:
    def matrix(rows: int, cols: int, letter: str):
        if letter == "n":
            return fresh_view((case.batch, rows, cols), torch.bfloat16)
        return matrix(cols, rows, "n").permute(0, 2, 1)

    views = matrix(case.m, case.k, case.layout[0]), matrix(case.k, case.n, case.layout[1]), matrix(case.m, case.n, "n")
    return cost.shape_of(next(shapes.problems(*views, None)))


def sample(count: int, seed: int) -> list[GemmCase]:
    """Random shapes, with some made round as real layers are, and some with a row-major b."""
    source, cases = random.Random(seed), []
    for case in random_cases(count, seed):
        if source.random() < 0.3:
            case = replace(case, n=-(-case.n // 128) * 128, k=-(-case.k // 128) * 128)
        cases.append(replace(case, layout="nn") if source.random() < 0.12 else case)
    return cases


def contenders(menu: cost.Menu, shape: Shape) -> list[GemmConfig]:
    """About fifty configurations that the model likes, with some noise to reach those that it wrongs."""
    times, splits = menu.rank(shape, Constants())
    picked: list[GemmConfig] = []
    for i in np.argsort(times * np.exp(np.random.normal(0, 0.07, len(times))))[:600]:
        config = menu.config(i, int(splits[i]), shape)
        if np.isfinite(times[i]) and config not in picked and sum(c.tiling == config.tiling for c in picked) < 3:
            picked.append(config)
    return picked[:50]


def measure(path: Path, seconds: float, seed: int) -> None:
    menu, records, end = cost.Menu(CANDIDATES, SM_COUNT), [], time.monotonic() + seconds
    flush = torch.zeros(25 << 20, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for case in (case for case in sample(5000, seed) if 0.2 < h100_floor(case) < 500):
            if time.monotonic() > end:
                break
            shape, sets, pool = shape_of(case), case.inputs(), torch.cuda.graph_pool_handle()
            calls, configs = max(2, min(20, int(250 / (h100_floor(case) + 2)))), contenders(menu, shape)
            replays = [timing.Replay(partial(gemm, config=config), sets, calls, pool) for config in configs]
            for config, replay in zip(configs, replays, strict=True):
                times = []
                for _ in range(3):
                    time.sleep(0.003 * (h100_floor(case) > 6))
                    flush.sum()
                    times.append(timing.microseconds(replay, hide_submission=False) / calls)
                records.append([astuple(shape), config.to_numbers(), min(times), calls])
    path.write_text(json.dumps(records))


def fit(path: Path) -> None:
    """Least squares on log time, weighted towards each shape's fast configurations and their order."""
    described, numbers, times, calls = zip(*json.loads(path.read_text()), strict=True)
    shape, times = Shape(*map(np.array, zip(*described, strict=True))), np.array(times)
    configs = [GemmConfig.from_numbers(config) for config in numbers]
    table, splits = Configs(configs, SM_COUNT), np.array([config.global_split for config in configs], float)
    group = np.unique(np.array(described, float), axis=0, return_inverse=True)[1]
    best = np.full(group.max() + 1, np.inf)
    np.minimum.at(best, group, times)
    weight, start = (best[group] / times) ** 1.5, np.log(astuple(Constants()))

    def predict(x: np.ndarray) -> np.ndarray:
        return microseconds(shape, table, splits, Constants(*np.exp(x))) + GRAPH_START / np.array(calls)

    def residuals(x: np.ndarray) -> np.ndarray:
        error = np.log(predict(x) / times)
        shared = (np.bincount(group, error * weight) / np.bincount(group, weight))[group]
        return np.concatenate([(error - 0.4 * shared) * np.sqrt(weight), 0.1 * (x - start)])

    x = least_squares(residuals, start, loss="soft_l1", f_scale=0.04, max_nfev=60).x
    for name, value in asdict(Constants(*np.exp(x))).items():
        print(f"    {name}: float = {value:.3g}")
    order = np.lexsort((predict(x), group))
    chosen = order[np.searchsorted(group[order], range(len(best)))]
    print(f"# {len(best)} shapes; the model's choice takes {np.mean(times[chosen] / best):.3f} of the best time")


def pick_menus() -> None:
    """For each range of N, the tilings that lose least against a free choice, large losses counting extra."""
    menu, cases = cost.Menu(CANDIDATES, SM_COUNT), [*sample(12000, 0), *STANDARD * 30]
    first_entries = np.searchsorted([CANDIDATES.index(entry.tiling) for entry in menu.entries], range(len(CANDIDATES)))
    known = {case: np.minimum.reduceat(menu.rank(shape_of(case), Constants())[0], first_entries) for case in set(cases)}
    for low, high in zip([0, *menus.MENUS], menus.MENUS, strict=False):
        times = np.array([known[case] for case in cases if low < case.n <= high])
        loss = np.log(times / times.min(1, keepdims=True))
        # The shortest products are well ahead of other libraries, so a loss there matters less.
        risk = 60 * np.clip((times.min(1, keepdims=True) - 3) / 6, 0.05, 1)
        kept = [CANDIDATES.index(tiling) for tiling in KEPT.get(high, [])]
        chosen: list[int] = []
        for _ in range(4 * menus.SIZE):
            chosen = chosen[len(kept) + 1 - menus.SIZE :]
            left = np.minimum(loss, loss[:, kept + chosen].min(1, keepdims=True, initial=9))
            chosen.append(int((left + risk * left**2).mean(0).argmin()))
        tilings = sorted({CANDIDATES[i] for i in kept + chosen}, key=lambda t: (t.rows * t.cols, astuple(t)))
        print(f"    {high}: ({''.join(f'Tiling{astuple(tiling)}, ' for tiling in tilings)}),")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("measure", "fit", "menus"))
    parser.add_argument("file", type=Path, nargs="?", default=Path("times.json"))
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=202)
    options = parser.parse_args()
    if options.step == "measure":
        measure(options.file, options.seconds, options.seed)
    elif options.step == "fit":
        fit(options.file)
    else:
        pick_menus()
