"""`ck.gemm` on DTensors: place the inputs so that each rank multiplies its own shards.

This module is imported at the first DTensor, since torch.distributed.tensor is slow to load.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from cute_kernels.gemm import operators, shapes
from cute_kernels.gemm.activation import GATED
from cute_kernels.runtime.plans import contiguous_strides


@dataclass(frozen=True)
class Rule:
    """The placements along one dimension of the mesh."""

    a: Placement
    b: Placement
    bias: Placement
    out: Placement


def _rule(a: DTensor, b: DTensor, mesh_dim: int, activation: str | None) -> Rule:
    """Keep the split of `a`'s rows or batches if it has one, else that of `b`'s columns or batches, else that of K."""
    whole, rank = Replicate(), max(a.ndim, b.ndim)
    if min(a.ndim, b.ndim) < 2:
        return Rule(whole, whole, whole, whole)
    left, right = _split_from_end(a, mesh_dim), _split_from_end(b, mesh_dim)
    if left == -2:
        return Rule(Shard(a.ndim - 2), whole, whole, Shard(rank - 2))
    if (batch := left if left < -2 else right) < -2:
        of_a, of_b = (Shard(t.ndim + batch) if t.ndim >= -batch and t.shape[batch] != 1 else whole for t in (a, b))
        return Rule(of_a, of_b, whole, Shard(rank + batch))
    if right == -1 and activation not in GATED:
        return Rule(whole, Shard(b.ndim - 1), Shard(0), Shard(rank - 1))
    if (left == -1 or right == -2) and activation is None:
        return Rule(Shard(a.ndim - 1), Shard(b.ndim - 2), whole, Partial())
    return Rule(whole, whole, whole, whole)


def _split_from_end(tensor: DTensor, mesh_dim: int) -> int:
    """The sharded dimension as a negative index, or 0 if there is none or it may be broadcast."""
    placement = tensor.placements[mesh_dim]
    if type(placement) is not Shard or tensor.shape[placement.dim] == 1:
        return 0
    return placement.dim % tensor.ndim - tensor.ndim


class _AddedElsewhere(torch.autograd.Function):
    """Zeros for an addend of a partial sum that another rank adds. Every rank still computes its gradient."""

    @staticmethod
    def forward(ctx: Any, addend: Tensor) -> Tensor:
        return operators.filled(addend, addend.shape, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _local(tensor: DTensor, placements: list[Placement], results: list[Placement]) -> Tensor:
    """A tensor that is whole where the result is sharded gets only a part of its gradient on each rank."""
    gradients = [
        Partial() if p.is_replicate() and r.is_shard() else p for p, r in zip(placements, results, strict=True)
    ]
    return tensor.redistribute(placements=placements).to_local(grad_placements=gradients)


def _addend(tensor: DTensor | None, placements: list[Placement], results: list[Placement]) -> Tensor | None:
    if tensor is None:
        return None
    local = _local(tensor, [Replicate() if p.is_partial() else p for p in placements], results)
    elsewhere = any(r.is_partial() and tensor.device_mesh.get_local_rank(dim) for dim, r in enumerate(results))
    return _AddedElsewhere.apply(local) if elsewhere else local


def gemm(local_gemm: Callable[..., Tensor], a: Any, b: Any, bias: Any, activation: str | None, residual: Any) -> Tensor:
    mesh = a.device_mesh
    for name, tensor in (("b", b), ("bias", bias), ("residual", residual)):
        if (tensor is not None or name == "b") and not (isinstance(tensor, DTensor) and tensor.device_mesh == mesh):
            raise TypeError(f"{name} is a {type(tensor).__name__} outside the mesh of a; pass a DTensor on {mesh}")
    # Checked on whole shapes, so that every rank raises, and before any of them communicates.
    shape = shapes.fused_shape(a, b, bias, activation, residual=residual)
    rules = [_rule(a, b, dim, activation) for dim in range(mesh.ndim)]
    results = [rule.out for rule in rules]
    local = local_gemm(
        _local(a, [rule.a for rule in rules], results),
        _local(b, [rule.b for rule in rules], results),
        bias=_addend(bias, [rule.bias for rule in rules], results),
        activation=activation,
        residual=_addend(residual, results, results),
    )
    return DTensor.from_local(local, mesh, results, shape=torch.Size(shape), stride=contiguous_strides(shape))
