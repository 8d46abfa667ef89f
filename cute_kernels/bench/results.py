"""What `bench --json` printed, and the commands that draw it."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import torch

from cute_kernels.bench import chart, runner
from cute_kernels.bench.case import Case
from cute_kernels.bench.runner import Row
from primitives.drawing import Drawable, Picture

_CALLS = {"graph": "in CUDA graphs", "eager": "called eagerly", "compile": "under torch.compile"}


@dataclass(frozen=True)
class Results(Drawable):
    """Benchmark rows with their setting. In a notebook they draw a roofline."""

    gpu: str
    torch: str
    through: str
    rows: tuple[Row, ...] = field(repr=False)

    @staticmethod
    def measure(cases: Sequence[Case], peers: Sequence[str] = ("torch",), through: str = "graph") -> "Results":
        """Check and time `cases` on the current GPU."""
        return Results(
            torch.cuda.get_device_name(), torch.__version__, through, tuple(runner.run(cases, peers, through))
        )

    @staticmethod
    def load(*paths: str | PathLike[str]) -> "Results":
        """Join runs with one setting. A case that several of them hold takes its last time."""
        settings = set()
        rows: dict[str, Row] = {}
        for path in paths:
            try:
                run = json.loads(Path(path).read_text())
                settings.add((run["gpu"], run["torch"], run["through"]))
                rows |= {row["name"]: Row(**row) for row in run["rows"]}
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{path} is not what `bench --json` prints ({error}); pass such a file") from None
        if len(settings) != 1:
            raise ValueError(f"the settings are {sorted(settings)}; pass runs of one GPU, torch and --through")
        gpu, version, through = settings.pop()
        return Results(gpu, version, through, tuple(rows.values()))

    @property
    def setting(self) -> str:
        return f"{self.gpu}, torch {self.torch.partition('+')[0]}, {_CALLS[self.through]}"

    def draw(self) -> Picture:
        from cute_kernels.drawing import roofline

        return roofline.draw(self)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", nargs="+", help="files that hold the output of `bench --json`")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the picture to write")
    parser.add_argument("--roofline", action="store_true", help="a roofline, which needs matplotlib, not the ratios")


def run(options: argparse.Namespace) -> None:
    try:
        if not options.roofline and Path(options.output).suffix != ".svg":
            raise ValueError(f"the output is {options.output}, and the chart of ratios is an SVG; end its name in .svg")
        results = Results.load(*options.results)
        if options.roofline:
            results.draw().save(options.output)
        else:
            Path(options.output).write_text(chart.svg(results.rows, results.setting), encoding="utf-8")
    except (ImportError, OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
