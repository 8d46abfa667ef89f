"""The operands and modifiers that the asynchronous copies share."""

from typing import Any

from cutlass import Int32, Int64, Uint16
from cutlass._mlir import ir

from primitives import cluster, debug, mbarrier
from primitives._define import TCGEN05
from primitives._operands import Int, Memory, check_range, shared_address
from primitives.cluster import Remote, remote_address

CREDIT = ".mbarrier::complete_tx::bytes"


def options(
    *, multicast: Int | None = None, cta_group: int | None = None, policy: int | Int64 | None = None
) -> tuple[str, list[Any]]:
    """An instruction's optional modifiers, and the trailing operands that go with them."""
    modifiers, operands = "", []
    if multicast is not None:
        modifiers += ".multicast::cluster"
        operands.append(_block_mask(multicast))
    if cta_group is not None:
        TCGEN05.require("cta_group")
        modifiers += group_modifier(cta_group)
    if policy is not None:
        modifiers += ".L2::cache_hint"
        operands.append(Int64(policy))
    return modifiers, operands


def group_modifier(cta_group: int) -> str:
    if cta_group not in (1, 2):
        raise ValueError(f"cta_group is {cta_group}; pass 1, or 2 for a pair of blocks")
    return f".cta_group::{cta_group}"


def kernel_group_modifier(cta_group: int) -> str:
    """`group_modifier` for a tcgen05 instruction, all of which must agree within one kernel."""
    modifier, scope = group_modifier(cta_group), ir.InsertionPoint.current.block.owner.operation
    while "function_type" not in scope.attributes:
        scope = scope.parent
    key = "primitives.cta_group"
    if key in scope.attributes and scope.attributes[key].value != modifier:
        raise ValueError(
            f"cta_group is {cta_group}, but this kernel has already used {3 - cta_group}; "
            "pass the same cta_group to every tcgen05 and tmem call of a kernel"
        )
    scope.attributes[key] = ir.StringAttr.get(modifier)
    return modifier


def credited_barrier(barrier: Memory | Remote, cta_group: int | None) -> Int32:
    """The address of the barrier that a load credits. Only a pair's loads may credit the other block."""
    if not isinstance(barrier, Remote):
        return shared_address("barrier", barrier, mbarrier.BYTES)
    if cta_group != 2:
        raise ValueError(f"barrier is in another block and cta_group is {cta_group}; pass a local one, or cta_group=2")
    return remote_address("barrier", barrier, mbarrier.BYTES)


def _block_mask(mask: Int) -> Uint16:
    check_range("multicast", mask, 1, 0xFFFF)
    if debug.enabled():
        blocks = cluster.size()
        message = "multicast is {} in a cluster of {} blocks; set only the bits of their ranks"
        debug.require(Int32(mask) >> blocks == 0, message, Int32(mask), blocks)
    return Uint16(mask)
