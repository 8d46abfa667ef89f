"""A GEMM configuration: a cluster's tiles, a block's shared memory, and the order of the tiles."""

from cute_kernels.gemm import multistage, preview
from cute_kernels.gemm.config import GemmConfig, Tiling
from cute_kernels.gemm.shared_memory import BARRIER_BYTES, SHARED_BYTES, SharedMemory, fit_stages
from cute_kernels.indexing import ceil_div
from cute_kernels.runtime.device import Device
from primitives.drawing import Picture
from primitives.drawing.canvas import (
    FAINT,
    INK,
    LIGHT_BLUE,
    LIGHT_GREEN,
    LIGHT_ORANGE,
    PAPER,
    PASTELS,
    RULE,
    Canvas,
)

_PANEL, _HEIGHT, _GAP = 300, 210, 4
_WARPGROUPS, _OTHER = (LIGHT_GREEN, "#dcf2de", "#8fd0a0"), PASTELS[1]
_UNITS = 2048
"""The most units whose order is drawn."""


def draw(config: GemmConfig, sizes: tuple[int, ...], sm_count: int) -> Picture:
    if len(sizes) not in (0, 3):
        raise ValueError(f"the sizes are {sizes}; pass m, n and k, or none")
    tiling, slices = config.tiling, config.cluster_split * config.global_split
    memory = _memory(config)
    facts = [
        f"{sum(name == 'a' for name, *_ in memory)} stages of 16-bit operands",
        f"{tiling.accumulators} sums a thread" + " in tensor memory" * tiling.schedule.startswith("tmem"),
        *[f"{config.cols} columns in use"] * (config.width is not None),
        *[f"K in {config.cluster_split} slices within a cluster"] * (config.cluster_split > 1),
        *[f"the last wave's K in {config.global_split} slices that a second kernel sums"] * (config.global_split > 1),
    ]
    title = f"{tiling.rows}×{tiling.cols}×{tiling.depth} tiles, {tiling.schedule}{', swapped' * tiling.swap}"
    canvas = Canvas(title, "; ".join(facts) + ".")
    top = canvas.bottom + 18
    canvas.text(0, top, "One cluster" + ", for one slice of K" * (slices > 1), bold=True)
    _paint_cluster(canvas, top + 12, config)
    if sizes:
        _paint_order(canvas, _PANEL + 24, top, config, (sizes[0], sizes[1], sizes[2]), sm_count)
    _paint_memory(canvas, canvas.bottom + 20, memory)
    return canvas.picture()


def _operands(tiling: Tiling) -> tuple[str, str]:
    return ("b", "a") if tiling.swap else ("a", "b")


def _paint_cluster(canvas: Canvas, top: float, config: GemmConfig) -> None:
    """A stage of each operand, beside the tiles that it goes to."""
    tiling, (down, across) = config.tiling, config.multicast
    scale = min((_PANEL - 50) / (across * tiling.cols), (_HEIGHT - 50) / (down * tiling.rows), 0.9)
    width, height, (first, second) = (
        max(scale * tiling.cols, 200 / max(across, 3)),
        scale * tiling.rows,
        _operands(tiling),
    )
    left, upper = 44 + _GAP, top + 24 + _GAP
    for i in range(down):
        canvas.cell(0, upper + i * (height + _GAP), 44, height, LIGHT_BLUE, f"{first} {tiling.rows}×{tiling.depth}")
    for j in range(across):
        canvas.cell(left + j * (width + _GAP), top, width, 24, LIGHT_ORANGE, f"{second} {tiling.depth}×{tiling.cols}")
        for i in range(down):
            _paint_tile(canvas, left + j * (width + _GAP), upper + i * (height + _GAP), width, height, tiling)
    shared = [(first, across), (second, down // tiling.cta_group)]
    notes = [
        f"An outlined tile is a block's.{' Rows run along N.' * tiling.swap}",
        *(f"Each load of {name} is multicast to {count} blocks." for name, count in shared if count > 1),
        *[f"Two blocks multiply as one, each holding half of {second}."] * (tiling.cta_group == 2),
    ]
    for i, note in enumerate(notes):
        canvas.text(0, upper + down * (height + _GAP) + 7 + 11 * i, note, size=7.5, color=FAINT)


def _paint_tile(canvas: Canvas, x: float, y: float, width: float, height: float, tiling: Tiling) -> None:
    if tiling.schedule.startswith("tmem") or tiling.schedule == "pingpong":
        holder = "warpgroups 0, 1 in turn" if tiling.schedule == "pingpong" else "tensor memory"
        canvas.cell(x, y, width, height, LIGHT_GREEN, holder)
    else:
        down, across = tiling.rows // tiling.warpgroup_rows, tiling.cols // tiling.warpgroup_cols
        for group in range(tiling.warpgroups):
            corner = x + group % across * width / across, y + group // across * height / down
            canvas.cell(*corner, width / across, height / down, _WARPGROUPS[group], f"warpgroup {group}")
    canvas.box(x, y, width, height, edge=INK, line=0.9)


def _memory(config: GemmConfig) -> list[tuple[str, int, str]]:
    """The parts of a block's shared memory on an H100 or B200, in order, each with its bytes and color."""
    tiling, first_bytes = config.tiling, 2 * config.tiling.rows * config.tiling.depth
    sizes = first_bytes, tiling.stage_bytes - first_bytes
    stage = list(zip(_operands(tiling), sizes, (LIGHT_BLUE, LIGHT_ORANGE), strict=True))
    if tiling.schedule == "multistage":
        stages = fit_stages(config, multistage.room_for_stages(tiling, Device("sm_90a", 1)))
        return [*stage * stages, ("output", multistage.staging_bytes(tiling), LIGHT_GREEN)]
    memory = SharedMemory.of(tiling, 2, config.cluster_split)
    return [
        ("barriers", BARRIER_BYTES, FAINT),
        ("output", memory.stages_offset - BARRIER_BYTES, LIGHT_GREEN),
        *stage * fit_stages(config, memory.stages_within(SHARED_BYTES)),
        *[("partial sums", memory.inbox_bytes, _OTHER)] * bool(memory.inbox_bytes),
    ]


def _paint_memory(canvas: Canvas, top: float, parts: list[tuple[str, int, str]]) -> None:
    scale, total = (2 * _PANEL + 24) / SHARED_BYTES, sum(nbytes for _, nbytes, _ in parts)
    canvas.text(0, top, f"A block's shared memory: {total / 1024:.0f} of {SHARED_BYTES // 1024} KiB", bold=True)
    canvas.box(0, top + 10, SHARED_BYTES * scale, 22, PAPER, RULE)
    used = 0
    for i, (name, nbytes, color) in enumerate(parts):
        label = f"{name}{parts[:i].count(parts[i])}" if name in ("a", "b") else name
        canvas.cell(used * scale, top + 10, nbytes * scale, 22, color, label)
        used += nbytes
    canvas.legend(0, top + 43, [("", color, f"{name}: {n / 1024:g} KiB") for name, n, color in dict.fromkeys(parts)])


def _paint_order(
    canvas: Canvas, left: float, top: float, config: GemmConfig, sizes: tuple[int, int, int], sm_count: int
) -> None:
    scheduler, tiling = preview.scheduler_of(config, sizes, sm_count), config.tiling
    units, clusters = (
        scheduler.whole_units + (scheduler.units - scheduler.whole_units) // config.global_split,
        scheduler.clusters,
    )
    height, width = tiling.rows * config.multicast[0], config.cols * config.multicast[1]
    places = [(row // height, col // width) for row, col in preview.unit_corners(scheduler, min(units, _UNITS))]
    if tiling.swap:
        places, height, width = [place[::-1] for place in places], width, height
    down, across = (1 + max(axis) for axis in zip(*places, strict=True))
    wide, high = min(_PANEL / across, 40), min((_HEIGHT + 14) / down, 24)
    canvas.text(left, top, f"The output of {'×'.join(map(str, sizes))} on {sm_count} SMs", bold=True)
    numbered = wide > 4 * len(str(clusters)) and high > 6.5
    for unit, (row, col) in enumerate(places):
        color, label = PASTELS[unit // clusters % len(PASTELS)], str(unit % clusters) * numbered
        canvas.cell(left + col * wide, top + 12 + row * high, wide, high, color, label)
    waves = ceil_div(scheduler.units, clusters)
    notes = [
        f"A cell is a unit of {height}×{width}{', numbered by its cluster' * numbered}. A color is a wave.",
        f"{clusters} clusters take {scheduler.units} units in {waves} wave{'s' * (waves > 1)}."
        + f" The first {_UNITS} are shown." * (units > _UNITS),
    ]
    for i, note in enumerate(notes):
        canvas.text(left, top + 23 + down * high + 11 * i, note, size=7.5, color=FAINT)
