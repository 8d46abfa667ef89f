"""Blackwell's tensor memory: 128 lanes of 512 32-bit columns (sm_100a, 100f, 103a). Simulated, not run on hardware.

An address is `lane << 16 | column`. Warp w of a block can load and store only the 32 lanes from 32 (w % 4).
"""

from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Float32, Int32, Numeric

from primitives import debug
from primitives._asm import Out, asm
from primitives._copies import kernel_group_modifier
from primitives._define import TCGEN05, primitive
from primitives._operands import (
    Fragment,
    Int,
    Memory,
    check_range,
    fill,
    pin,
    pointer,
    registers,
    results_for,
    shared_address,
)

LANE = 1 << 16
LANES, COLUMNS = 128, 512

# Each shape's lanes, and the registers and columns of one repeat.
_SHAPES = {"32x32b": (32, 1, 1), "16x64b": (16, 1, 2), "16x128b": (16, 2, 4), "16x256b": (16, 4, 8)}


@primitive(TCGEN05)
def allocate(slot: Memory, columns: int, *, cta_group: int = 1) -> None:
    """`tcgen05.alloc` (sm_100a, 100f, 103a): wait for `columns` columns, and write their address to the shared `slot`.

    One whole warp calls it; with `cta_group=2`, one in each block of the pair. Others call `allocated` after a barrier.
    """
    asm(
        f"tcgen05.alloc{kernel_group_modifier(cta_group)}.sync.aligned.shared::cta.b32 [$slot], $columns;",
        slot=shared_address("slot", slot, 4),
        columns=_allocation(columns),
    )


@primitive(TCGEN05)
def allocated(slot: Memory) -> cute.Pointer:
    """`ld.shared` (sm_100a, 100f, 103a): the tensor memory whose address `allocate` wrote to `slot`.

    Any thread calls it.
    """
    (start,) = asm("ld.shared.b32 $d, [$slot];", d=Out(Int32), slot=shared_address("slot", slot, 4))
    return _pointer(Int32(start), Float32, 32)


@primitive(TCGEN05)
def relinquish(*, cta_group: int = 1) -> None:
    """`tcgen05.relinquish_alloc_permit` (sm_100a, 100f, 103a): promise that this block allocates no more.

    One whole warp calls it.
    """
    asm(f"tcgen05.relinquish_alloc_permit{kernel_group_modifier(cta_group)}.sync.aligned;")


@primitive(TCGEN05)
def free(memory: Memory, columns: int, *, cta_group: int = 1) -> None:
    """`tcgen05.dealloc` (sm_100a, 100f, 103a): give back an allocation, as every block must before it exits.

    One whole warp calls it, once all use is over; with `cta_group=2`, one in each block of the pair.
    """
    asm(
        f"tcgen05.dealloc{kernel_group_modifier(cta_group)}.sync.aligned.b32 $at, $columns;",
        at=address("memory", memory),
        columns=_allocation(columns),
    )


@primitive(TCGEN05)
def at(memory: Memory, *, lane: Int = 0, column: Int = 0) -> cute.Pointer:
    """A pointer `lane` lanes and `column` 32-bit columns on from the start of `memory`."""
    check_range("lane", lane, 0, LANES - 1)
    check_range("column", column, 0, COLUMNS - 1)
    return _pointer(address("memory", memory) + (lane * LANE + column), Float32)


@primitive(TCGEN05)
def accumulator(
    memory: Memory,
    shape: tuple[int, int],
    dtype: type[Numeric] = Float32,
    *,
    cta_group: int = 1,
    weight_stationary: bool = False,
) -> cute.Tensor:
    """This block's (rows, N) part of a `tcgen05.mma` result at `memory`. Each element takes a whole column.

    With 128 rows, row i is lane i; further sets of 128 follow in the next N columns. 64 rows take the first 16 lanes
    of each 32. In a pair or weight-stationary, 64 or 32 rows instead fill all lanes, with N cut into 2 or 4 parts.
    """
    sizes, strides = accumulator_layout(*shape, folded=cta_group == 2 or weight_stationary)
    return _tensor(memory, dtype, sizes, [[stride * 32 // dtype.width for stride in mode] for mode in strides])


@primitive(TCGEN05)
def operand(memory: Memory, shape: tuple[int, int], dtype: type[Numeric]) -> cute.Tensor:
    """An (M, K) operand A at `memory`: rows lie as in an `accumulator` of one block, and K is packed into columns."""
    rows, depth = shape
    packed = 32 // dtype.width
    sizes, strides = accumulator_layout(rows, depth // packed, folded=False)
    return _tensor(memory, dtype, (sizes[0], (depth,)), [[stride * packed for stride in strides[0]], [1]])


def accumulator_layout(rows: int, columns: int, *, folded: bool) -> tuple[Any, Any]:
    """The shape and the strides, in addresses, of an accumulator. `folded` is for pairs and weight-stationary MMAs."""
    if rows % LANES == 0 and 0 < rows // LANES * columns <= COLUMNS:
        return ((LANES, rows // LANES), (columns,)), ((LANE, columns), (1,))
    if rows == 64 and not folded and 0 < columns <= COLUMNS:
        return ((16, 4), (columns,)), ((LANE, 32 * LANE), (1,))
    if rows in (32, 64) and folded and 0 < columns * rows <= LANES * COLUMNS:
        return ((rows,), (columns * rows // LANES, LANES // rows)), ((LANE,), (1, rows * LANE))
    raise ValueError(
        f"shape gives {rows} rows of {columns} columns; use 64 rows or a multiple of 128 (or 32, weight-stationary), "
        f"within {LANES} lanes of {COLUMNS} columns"
    )


@primitive(TCGEN05)
def load(fragment: cute.Tensor, source: Memory, *, shape: str = "32x32b") -> None:
    """`tcgen05.ld.sync.aligned.SHAPE.xN.b32` (sm_100a, 100f, 103a): start filling `fragment`, whose size gives N.

    The whole warp calls it with one address, and then `wait_load`. With "32x32b", register i of lane t is column i of
    lane t. With "16x256b", the registers hold 16 lanes as one warp's `wgmma` accumulator holds 16 rows.
    """
    results = results_for("fragment", fragment)
    opcode, start = _access("source", source, shape, results.count)
    fill(fragment, asm(f"tcgen05.ld{opcode} {{$d}}, [$at];", d=results, at=start))


@primitive(TCGEN05)
def store(destination: Memory, fragment: Fragment, *, shape: str = "32x32b") -> None:
    """`tcgen05.st.sync.aligned.SHAPE.xN.b32` (sm_100a, 100f, 103a): the inverse of `load`.

    The whole warp calls it, and then `wait_store`.
    """
    words = registers("fragment", fragment)
    opcode, start = _access("destination", destination, shape, len(words))
    asm(f"tcgen05.st{opcode} [$at], {{$words}};", at=start, words=words)


@primitive(TCGEN05)
def wait_load(*fragments: cute.Tensor) -> None:
    """`tcgen05.wait::ld` (sm_100a, 100f, 103a): wait for this thread's loads. The whole warp calls it.

    Name the `fragments` that were loaded, so that the compiler keeps their readers behind the wait.
    """
    asm("tcgen05.wait::ld.sync.aligned;")
    pin(fragments)


@primitive(TCGEN05)
def wait_store() -> None:
    """`tcgen05.wait::st` (sm_100a, 100f, 103a): wait for this thread's stores. The whole warp calls it."""
    asm("tcgen05.wait::st.sync.aligned;")


def address(what: str, memory: Memory) -> Int32:
    """The address of a tensor or pointer in tensor memory, which errors call `what`."""
    return Int32(pointer(what, memory, AddressSpace.tmem, 1).toint())


def _pointer(start: Int32, dtype: type[Numeric], divisor: int = 1) -> cute.Pointer:
    return cute.make_ptr(dtype, start, AddressSpace.tmem, assumed_align=divisor)


def _tensor(memory: Memory, dtype: type[Numeric], sizes: Any, strides: Any) -> cute.Tensor:
    layout = cute.make_layout(sizes, stride=tuple(map(tuple, strides)))
    return cute.make_tensor(_pointer(address("memory", memory), dtype), layout)


def _allocation(columns: int) -> int:
    if columns not in (32, 64, 128, 256, 512):
        raise ValueError(f"columns is {columns}; round it up to 32, 64, 128, 256 or 512")
    return columns


def _access(what: str, memory: Memory, shape: str, count: int) -> tuple[str, Int32]:
    """The modifiers and the address of a load or store of `count` registers."""
    if shape not in _SHAPES:
        raise ValueError(f"shape is {shape!r}; use one of {', '.join(_SHAPES)}")
    lanes, least, columns = _SHAPES[shape]
    if count & (count - 1) or not least <= count <= 128:
        raise ValueError(f"fragment has {count} registers; with {shape} pass a power of two from {least} to 128")
    start, repeats = address(what, memory), count // least
    if isinstance(memory, cute.Tensor) and repeats * columns > (held := _columns(memory)):
        raise ValueError(f"fragment covers {repeats * columns} columns and {what} has {held}; pass a shorter fragment")
    if debug.enabled():
        first, lane = cute.arch.thread_idx()[0] & 96, start >> 16
        debug.require(
            (lane >= first) & (lane + lanes <= first + 32) & ((start & 0xFFFF) + repeats * columns <= COLUMNS),
            f"{what} is at lane {{}}, column {{}}; stay in this warp's 32 lanes from {{}}, and in {COLUMNS} columns",
            *(lane, start & 0xFFFF, first),
        )
    return f".sync.aligned.{shape}.x{repeats}.b32", start


def _columns(tensor: cute.Tensor) -> int:
    """The columns from a tensor's first to its last, or all of them if that is not known while tracing."""
    modes = list(zip(cute.flatten_to_tuple(tensor.shape), cute.flatten_to_tuple(tensor.stride), strict=True))
    if not all(isinstance(number, int) for mode in modes for number in mode):
        return COLUMNS
    return sum((size - 1) * stride for size, stride in modes) * tensor.element_type.width // 32 % LANE + 1
