"""The `bench` command."""

import argparse
import json
from dataclasses import asdict
from typing import Any

import torch

from cute_kernels.bench import (
    chained_cases,
    conv_cases,
    fused_cases,
    gemm_cases,
    grouped_cases,
    host,
    mla_cases,
    movement_cases,
    report,
    runner,
    sizes,
    typed_cases,
)
from cute_kernels.bench.case import Case

# Each family of cases is a module with `STANDARD` and `random_cases(count, seed)`.
_FAMILIES = (gemm_cases, typed_cases, fused_cases, grouped_cases, chained_cases, movement_cases, conv_cases, mla_cases)
_PEERS = ("torch", "compiled", "padded", "cublaslt", "quack", "deepgemm", "flashmla")
_SLOW_PEERS = ("quack-tuned",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", default="", help="only cases whose name holds this text, or host, or sim")
    others = parser.add_mutually_exclusive_group()
    others.add_argument("--random", type=int, metavar="N", help="N random cases of each kind, not the standard ones")
    others.add_argument("--size", choices=sizes.SIZES, help="every op at this size, not the standard cases")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="the seed of the random cases")
    parser.add_argument("--peers", nargs="*", choices=_PEERS + _SLOW_PEERS, help="by default torch alone with --random")
    parser.add_argument("--through", choices=("graph", "eager", "compile"), default="graph", help="how to call")
    parser.add_argument("--memory", action="store_true", help="also print a table of peak memory")
    parser.add_argument("--json", action="store_true", help="print JSON and not a table")


def run(options: argparse.Namespace) -> None:
    peers = options.peers if options.peers is not None else ("torch",) if options.random else _PEERS
    if options.filter != "sim" and not torch.cuda.is_available():
        raise SystemExit("bench needs a CUDA GPU; without one, only `bench sim` runs")
    if options.filter in ("host", "sim"):
        costs = host.simulator_costs() if options.filter == "sim" else host.gpu_costs("quack" in peers)
        lines = [[name, f"{value:.3g}"] for name, value in costs.items()]
        print(json.dumps(costs, indent=1) if options.json else report.markdown(["Cost", "Measured"], lines))
        return
    rows = runner.run(_cases(options), peers, options.through)
    setting = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "through": options.through}
    if options.json:
        result: dict[str, Any] = {**setting, "rows": [asdict(row) for row in rows]}
        print(json.dumps(result, indent=1))
    else:
        print(", ".join(f"{name}: {value}" for name, value in setting.items()), report.table(rows), sep="\n\n")
        if options.memory:
            print("", report.memory_table(rows), sep="\n")


def _cases(options: argparse.Namespace) -> list[Case]:
    cases: list[Case] = []
    for family in _FAMILIES:
        cases += family.STANDARD if options.random is None else family.random_cases(options.random, options.seed)
    cases = cases if options.size is None else sizes.cases(options.size)
    chosen = [case for case in cases if options.filter in case.name]
    if not chosen:
        kinds = ", ".join(dict.fromkeys(case.name.split()[0] for case in cases))
        raise SystemExit(f"no case has {options.filter!r} in its name; try one of {kinds}, host, sim")
    return chosen
