"""Fit the Hopper GEMM's timing model to measurements, and pick its menus of tilings. Needs the `tune` extra.

python tools/tune_gemm.py measure times.json --seconds 120     on the GPU
python tools/tune_gemm.py fit times.json                       prints timing_model.Constants
python tools/tune_gemm.py menus                                prints menus.MENUS, from the current constants

With --waiting, each step is for the other types, whose warpgroups wait for each span. It keeps the 16-bit constants.
"""

import argparse
import json
import random
import time
from dataclasses import asdict, astuple, replace
from functools import cache, partial
from itertools import chain, starmap
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import least_squares

from cute_kernels import GemmConfig, Tiling, gemm, scaled_gemm
from cute_kernels.bench import runner, timing, typed_cases
from cute_kernels.bench.case import h100_floor
from cute_kernels.bench.gemm_cases import STANDARD, GemmCase, random_cases
from cute_kernels.bench.typed_cases import TypedCase
from cute_kernels.gemm import cost, menus, shapes
from cute_kernels.gemm.arithmetic import Arithmetic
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
        (128, 64, "overlapped", True, (208, 256)),
        (256, 64, "cooperative", True, (160,)),
        (192, 64, "cooperative", True, (96, 192)),
        (64, 128, "cooperative", False, (16, 32, 48, 64, 96, 128)),
        (64, 64, "cooperative", False, (192, 256)),
        (128, 128, "cooperative", False, (32, 48, 64)),
        (128, 64, "cooperative", False, (80, 96, 112, 128, 144)),
        (128, 64, "overlapped", False, (160, 176, 192, 208, 224, 240, 256)),
        (128, 64, "pingpong", True, (160, 208)),
        (128, 64, "pingpong", False, (128, 144, 160, 176, 192, 208)),
        (256, 64, "overlapped", False, (128,)),
        (256, 64, "cooperative", False, (160, 192, 208)),
        (128, 64, "cooperative", False, (256,)),
        (192, 64, "cooperative", False, (96, 128, 144, 192)),
    ]
    for cols in widths
]

WAITING_CANDIDATES = [
    Tiling(rows, cols, depth, "cooperative", swap)
    for rows, depth, swap, widths in [
        (64, 128, True, (8, 16, 32, 64)),
        (128, 128, True, (8, 16, 32)),
        (128, 64, True, (64, 96, 128, 192, 256)),
        (64, 128, False, (16, 32, 64)),
        (128, 128, False, (32,)),
        (128, 64, False, (64, 96, 128, 160, 192, 208, 256)),
        (256, 64, False, (128,)),
    ]
    for cols in widths
]
WAITING_MENUS = {"PROMOTED": ("fp8 row", "fp8 block"), "TRANSPOSING": ("tf32",), "SPLIT": ("float32",)}
WAITING_CONSTANTS = list(asdict(Constants())).index("span_latency")

# The model is good to a few percent. These won by less than that in the benchmark, so their menus keep them.
LARGEST = [Tiling(128, 256, schedule="overlapped"), Tiling(256, 192)]
KEPT = {
    768: [Tiling(128, 144, schedule="pingpong")],
    1280: [Tiling(64, 128, 128)],
    4608: [
        Tiling(64, 16, 256, swap=True),
        *(Tiling(128, cols, schedule="pingpong") for cols in (128, 192, 208)),
        LARGEST[0],
        Tiling(256, 208),
    ],
    9216: [Tiling(64, 128, swap=True), *LARGEST],
    2**31: [Tiling(64, 32, 128, swap=True), *LARGEST],
    "PROMOTED": [Tiling(64, 32, 128, swap=True), Tiling(64, 64, 128), Tiling(128, 192), Tiling(256, 128)],
    "TRANSPOSING": [Tiling(128, 32, 128), Tiling(128, 256), Tiling(128, 256, swap=True)],
    "SPLIT": [Tiling(128, 128)],
}


def shape_of(case: GemmCase | TypedCase) -> Shape:
    if isinstance(case, TypedCase):
        wide = "32" in case.kind
        dense = shape_of(GemmCase(case.m, case.n, 2 * case.k if wide else case.k // 2, layout=case.layout))
        kinds = {"promoted": case.kind != "tf32", "split": case.kind == "float32", "block_scales": "block" in case.kind}
        return replace(dense, out_itemsize=4 if wide else 2, float32=wide, **kinds)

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


def large_sample(count: int, seed: int) -> list[GemmCase]:
    """Shapes that keep the tensor cores busy, where the peers are closest and which are few among random ones."""
    source = random.Random(seed)
    sizes = ([grain * round(2 ** source.uniform(8, 14) / grain) for grain in (8, 8, k)] for k in (8, 64) * count)
    return [case for case in starmap(GemmCase, sizes) if case.flops > 826e6 * max(8, case.nbytes / 3e6)][:count]


def waiting_sample(count: int, seed: int) -> list[TypedCase]:
    cases = [case for case in typed_cases.random_cases(count, seed) if case.kind not in ("int8", "fp8 tensor")]
    return [replace(case, layout="nn") if case.kind == "tf32" else case for case in cases]


@cache
def candidates(kind: str | None, narrows: bool = False) -> cost.Menu:
    if kind is None:
        widths = [(tiling, cols) for tiling in CANDIDATES for cols in range(8, tiling.cols + 1, 8)]
        return cost.Menu(
            list(dict.fromkeys(menus.trimmed(tiling, n, 8) for tiling, n in widths)), SM_COUNT, narrows=narrows
        )
    arithmetic = Arithmetic(None, kind != "tf32", "32" in kind, kind == "float32")
    usable = [tiling for tiling in WAITING_CANDIDATES if arithmetic.registers(tiling) <= tiling.register_limit]
    return cost.Menu([t for t in usable if not arithmetic.split or t.accumulators <= 64], SM_COUNT, arithmetic.split)


def candidates_for(case: GemmCase | TypedCase) -> cost.Menu:
    if isinstance(case, TypedCase):
        return candidates(case.kind)
    tilings = (menus.trimmed(tiling, case.n, cost.grain(shape_of(case))) for tiling in CANDIDATES)
    return cost.Menu(list(dict.fromkeys(tilings)), SM_COUNT, narrows=cost.narrows(shape_of(case)))


def contenders(menu: cost.Menu, shape: Shape, count: int) -> list[GemmConfig]:
    """Configurations that the model likes, with some noise to reach those that it wrongs."""
    times, splits = menu.rank(shape, Constants())
    picked: list[GemmConfig] = []
    for i in np.argsort(times * np.exp(np.random.normal(0, 0.07, len(times))))[:600]:
        config = menu.config(i, int(splits[i]), shape)
        if np.isfinite(times[i]) and config not in picked and sum(c.tiling == config.tiling for c in picked) < 3:
            picked.append(config)
    return picked[:count]


def measure(path: Path, seconds: float, seed: int, waiting: bool) -> None:
    records, end = [], time.monotonic() + seconds
    flush = torch.zeros(25 << 20, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        mixed = chain.from_iterable(zip(sample(5000, seed), large_sample(5000, seed), strict=False))
        for case in waiting_sample(5000, seed) if waiting else mixed:
            if time.monotonic() > end:
                break
            if 0.2 < h100_floor(case) < 500:
                with runner.setting(case):
                    records += timed(case, captured(case), flush)
    path.write_text(json.dumps(records))


def is_hot(case: GemmCase | TypedCase) -> bool:
    """Whether it draws enough power to lower the clock, and so needs pauses and longer runs."""
    return case.flops > 826e6 * 6


def calls_of(case: GemmCase | TypedCase) -> int:
    return max(2, min(20, int((600 if is_hot(case) else 250) / (h100_floor(case) + 2))))


def captured(case: GemmCase | TypedCase) -> dict[GemmConfig, timing.Replay]:
    sets, pool = case.inputs()[:20], torch.cuda.graph_pool_handle()
    op = gemm if len(sets[0]) == 2 else scaled_gemm
    configs = contenders(candidates_for(case), shape_of(case), 16 if is_hot(case) else 30)
    return {config: timing.Replay(partial(op, config=config), sets, calls_of(case), pool) for config in configs}


def timed(case: GemmCase | TypedCase, replays: dict[GemmConfig, timing.Replay], flush: torch.Tensor) -> list[list]:
    times = np.zeros((2 if is_hot(case) else 3, len(replays)))
    for row in times:
        for i, replay in enumerate(replays.values()):
            time.sleep(0.005 * is_hot(case))
            flush.sum()
            row[i] = timing.microseconds(replay, hide_submission=False) / calls_of(case)
    shape = astuple(shape_of(case))
    return [[shape, c.to_numbers(), best, calls_of(case)] for c, best in zip(replays, times.min(0), strict=True)]


def fit(path: Path, waiting: bool) -> None:
    """Least squares on log time, weighted towards each shape's fast configurations and their order."""
    described, numbers, times, calls = zip(*json.loads(path.read_text()), strict=True)
    shape, times = Shape(*map(np.array, zip(*described, strict=True))), np.array(times)
    configs = [GemmConfig.from_numbers(config) for config in numbers]
    table, splits = Configs(configs, SM_COUNT), np.array([config.global_split for config in configs], float)
    table.stages = np.where(shape.split, Configs(configs, SM_COUNT, split=True).stages, table.stages)
    free = slice(WAITING_CONSTANTS, None) if waiting else slice(WAITING_CONSTANTS)
    group = np.unique(np.array(described, float), axis=0, return_inverse=True)[1]
    best = np.full(group.max() + 1, np.inf)
    np.minimum.at(best, group, times)
    weight, start = (best[group] / times) ** 1.5, np.log(astuple(Constants())[free])

    def fitted(x: np.ndarray) -> dict[str, float]:
        return dict(zip(list(asdict(Constants()))[free], np.exp(x), strict=True))

    def predict(x: np.ndarray) -> np.ndarray:
        return microseconds(shape, table, splits, Constants(**fitted(x))) + GRAPH_START / np.array(calls)

    def residuals(x: np.ndarray) -> np.ndarray:
        error = np.log(predict(x) / times)
        shared = (np.bincount(group, error * weight) / np.bincount(group, weight))[group]
        return np.concatenate([(error - 0.4 * shared) * np.sqrt(weight), 0.1 * (x - start)])

    x = least_squares(residuals, start, loss="soft_l1", f_scale=0.04, max_nfev=60).x
    for name, value in fitted(x).items():
        print(f"    {name}: float = {value:.3g}")
    order = np.lexsort((predict(x), group))
    chosen = order[np.searchsorted(group[order], range(len(best)))]
    print(f"# {len(best)} shapes; the model's choice takes {np.mean(times[chosen] / best):.3f} of the best time")


def best_times(case: GemmCase | TypedCase) -> dict[Tiling, float]:
    menu = candidates(case.kind) if isinstance(case, TypedCase) else candidates(None, cost.narrows(shape_of(case)))
    times = menu.rank(shape_of(case), Constants())[0]
    best = dict(zip(menu.tilings, np.minimum.reduceat(times, first_entries(menu)), strict=True))
    if isinstance(case, TypedCase):
        return best
    return {tiling: best[menus.trimmed(tiling, case.n, cost.grain(shape_of(case)))] for tiling in CANDIDATES}


@cache
def first_entries(menu: cost.Menu) -> np.ndarray:
    return np.flatnonzero([i == 0 or e.tiling != menu.entries[i - 1].tiling for i, e in enumerate(menu.entries)])


def pick(known: list[dict[Tiling, float]], keep: list[Tiling], size: int) -> str:
    """The tilings that lose least against a free choice, large losses counting extra."""
    tilings, times = list(known[0]), np.array([list(times.values()) for times in known])
    loss = np.log(times / times.min(1, keepdims=True))
    # The shortest products are well ahead of other libraries, so a loss there matters less.
    risk = 60 * np.clip((times.min(1, keepdims=True) - 3) / 6, 0.05, 1)
    kept = [tilings.index(tiling) for tiling in keep]
    chosen: list[int] = []
    for _ in range(4 * size):
        chosen = chosen[len(kept) + 1 - size :]
        left = np.minimum(loss, loss[:, kept + chosen].min(1, keepdims=True, initial=9))
        chosen.append(int((left + risk * left**2).mean(0).argmin()))
    picked = sorted({tilings[i] for i in kept + chosen}, key=lambda t: (t.rows * t.cols, astuple(t)))
    return f"({''.join(f'Tiling{astuple(tiling)}, ' for tiling in picked)})"


def pick_menus(waiting: bool) -> None:
    """One for each range of N, or for each kind of waiting, which leaves room for the kernel that copies an operand."""
    if waiting:
        cases = waiting_sample(3000, 0)
        for name, kinds in WAITING_MENUS.items():
            known = [best_times(case) for case in cases if case.kind in kinds]
            print(f"{name} = {pick(known, KEPT[name], menus.SIZE - ('32' in kinds[0]))}")
        return
    cases = [*sample(6000, 0), *large_sample(2000, 0), *STANDARD * 20]
    known = {case: best_times(case) for case in set(cases)}
    for low, high in zip([0, *menus.MENUS], menus.MENUS, strict=False):
        print(f"    {high}: {pick([known[c] for c in cases if low < c.n <= high], KEPT.get(high, []), menus.SIZE)},")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("measure", "fit", "menus"))
    parser.add_argument("file", type=Path, nargs="?", default=Path("times.json"))
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=202)
    parser.add_argument("--waiting", action="store_true")
    options = parser.parse_args()
    if options.step == "measure":
        measure(options.file, options.seconds, options.seed, options.waiting)
    elif options.step == "fit":
        fit(options.file, options.waiting)
    else:
        pick_menus(options.waiting)
