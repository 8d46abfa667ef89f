"""PTX's read-only special registers."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .formats import Value
from .threads import WARP, Team

Triple = tuple[Value, Value, Value]
CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


def unravel(index: Value, shape: Triple) -> Triple:
    """The x, y and z of a linear index, x running fastest."""
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


def _block_index(team: Team) -> Triple:
    if team.one_block:
        return team.block.index
    x, y, z = np.array([block.index for block in team.wave.blocks])[team.slots].T
    return x, y, z


def _quotient(a: Triple, b: Triple) -> Triple:
    return a[0] // b[0], a[1] // b[1], a[2] // b[2]


def _lane_bit(team: Team) -> Value:
    return 1 << team.tids % WARP


_VECTORS: dict[str, Callable[[Team], Triple]] = {
    "tid": lambda team: unravel(team.tids, team.launch.block),
    "ntid": lambda team: team.launch.block,
    "ctaid": _block_index,
    "nctaid": lambda team: team.launch.grid,
    "clusterid": lambda team: _quotient(_block_index(team), team.launch.cluster),
    "nclusterid": lambda team: _quotient(team.launch.grid, team.launch.cluster),
    "cluster_ctaid": lambda team: unravel(team.block.rank, team.launch.cluster),
    "cluster_nctaid": lambda team: team.launch.cluster,
}


def _component(vector: Callable[[Team], Triple], axis: int) -> Callable[[Team], Value]:
    return lambda team: vector(team)[axis]


REGISTERS: dict[str, Callable[[Team], Value]] = {
    **{f"%{name}.{'xyz'[axis]}": _component(vector, axis) for name, vector in _VECTORS.items() for axis in range(3)},
    "%laneid": lambda team: team.tids % WARP,
    "%warpid": lambda team: team.tids // WARP,
    "%lanemask_eq": _lane_bit,
    "%lanemask_lt": lambda team: _lane_bit(team) - 1,
    "%lanemask_le": lambda team: 2 * _lane_bit(team) - 1,
    "%lanemask_ge": lambda team: -_lane_bit(team),
    "%lanemask_gt": lambda team: -2 * _lane_bit(team),
    "%cluster_ctarank": lambda team: team.block.rank,
    "%cluster_nctarank": lambda team: math.prod(team.launch.cluster),
    "%is_explicit_cluster": lambda team: math.prod(team.launch.cluster) > 1,
    "%smid": lambda team: (team.wave.first_block + team.slots) % team.launch.options.sm_count,
    "%nsmid": lambda team: team.launch.options.sm_count,
    "%dynamic_smem_size": lambda team: team.launch.dynamic_shared,
    "WARP_SZ": lambda team: WARP,
}
