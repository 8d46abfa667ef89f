"""Benchmark rows as a Markdown table."""

from collections.abc import Sequence
from statistics import geometric_mean

from cute_kernels.bench.runner import OURS, Row


def markdown(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """A table whose first column is aligned left and the others right."""
    widths = [max(3, *(len(line[i]) for line in (header, *lines))) for i in range(len(header))]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    return "\n".join(
        "| " + " | ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) + " |"
        for line in (header, rule, *lines)
    )


def memory_table(rows: Sequence[Row]) -> str:
    """Each contender's peak megabytes in one call."""
    names = list(dict.fromkeys([OURS, *(name for row in rows for name in row.peak_bytes)]))
    lines = [
        [row.name, *(f"{row.peak_bytes[name] / 1e6:.2f}" if name in row.peak_bytes else "" for name in names)]
        for row in rows
    ]
    return markdown(["Peak memory, MB", *names], lines)


def table(rows: Sequence[Row]) -> str:
    """Our time, each peer's time over ours, and the floor over ours; then each peer's mean and worst ratio."""
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peers))
    lines = [
        [
            row.name,
            f"{row.ours:.2f}" if row.ours < 100 else f"{row.ours:.1f}",
            *(f"{row.peers[peer] / row.ours:.2f}×" if peer in row.peers else "" for peer in peers),
            "" if row.floor is None else f"{row.floor / row.ours:.0%}",
        ]
        for row in rows
    ]
    ratios = [[row.peers[peer] / row.ours for row in rows if peer in row.peers] for peer in peers]
    for label, summary in (("geometric mean", geometric_mean), ("worst", min)):
        lines.append([label, "", *(f"{summary(column):.2f}×" for column in ratios), ""])
    return markdown(["Case", "Ours, µs", *(f"vs {peer}" for peer in peers), "Share of floor"], lines)
