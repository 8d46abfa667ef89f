"""Kernels whose shared layouts, descriptors and tensor-memory layouts all come from the DSL's own tcgen05 atoms."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Constexpr
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers

from cute_kernels import Launch
from cute_kernels.sim import simulate

THREADS, COLUMNS = 128, 512


class Case(NamedTuple):
    m: int
    n: int
    k: int
    blocks: int = 1
    majors: str = "kk"
    a_in_tmem: bool = False


def barrier():
    return cute.arch.alloc_smem(cutlass.Int64, 1, 8)


def shared_tensor(dtype, layout):
    start = cute.arch.alloc_smem(dtype, cute.cosize(layout.outer), 1024)
    return cute.make_tensor(cute.recast_ptr(start, layout.inner, dtype), layout.outer)


@cute.jit
def fill(target, source):
    for i in range(cute.arch.thread_idx()[0], cute.size(target), THREADS):
        target[i] = source[i]


@cute.jit
def allocate(done, paired: Constexpr):
    slot = cute.arch.alloc_smem(cutlass.Int32, 1, 4)
    if cute.arch.thread_idx()[0] == 0:
        cute.arch.mbarrier_init(done, 1)
    if cute.arch.warp_idx() == 0:
        cute.arch.alloc_tmem(COLUMNS, slot, is_two_cta=paired)
    sync()
    return cute.arch.retrieve_tmem_ptr(cutlass.Float32, 16, slot)


@cute.jit
def free(tmem, paired: Constexpr):
    cute.arch.fence_view_async_tmem_load()
    sync()
    if cute.arch.warp_idx() == 0:
        cute.arch.dealloc_tmem(tmem, COLUMNS, is_two_cta=paired)


def sync():
    cute.arch.fence_view_async_shared()
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()


def in_tmem(tmem, dtype, layout):
    return cute.make_tensor(cute.recast_ptr(tmem, dtype=dtype), layout)


def thread_part(operation, tensor):
    copy = tcgen05.make_tmem_copy(cute.make_copy_atom(operation, tensor.element_type), tensor)
    return copy, copy.get_slice(cute.arch.thread_idx()[0])


def tmem_to_global(operation, source, target):
    copy, thread = thread_part(operation, source)
    mine = thread.partition_D(target)
    registers = cute.make_rmem_tensor(mine.shape, source.element_type)
    cute.copy(copy, thread.partition_S(source), registers)
    cute.basic_copy(registers, mine)


def global_to_tmem(operation, source, target):
    copy, thread = thread_part(operation, target)
    mine = thread.partition_S(source)
    registers = cute.make_rmem_tensor(mine.shape, target.element_type)
    cute.basic_copy(mine, registers)
    cute.copy(copy, registers, thread.partition_D(target))
    cute.arch.fence_view_async_tmem_store()


def static(tensor, rows, columns):
    return cute.make_tensor(tensor.iterator, cute.make_layout((rows, columns), stride=(columns, 1)))


def tiled_mma(case, inputs, output):
    a_major, b_major = (OperandMajorMode.K if major == "k" else OperandMajorMode.MN for major in case.majors)
    group = tcgen05.CtaGroup.TWO if case.blocks == 2 else tcgen05.CtaGroup.ONE
    source = tcgen05.OperandSource.TMEM if case.a_in_tmem else tcgen05.OperandSource.SMEM
    return blackwell_helpers.make_trivial_tiled_mma(inputs, inputs, a_major, b_major, output, group, case[:2], source)


@cute.kernel
def product(a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, case: Constexpr):
    inputs, output, rank = a.element_type, c.element_type, cute.arch.block_idx()[0]
    mma, done = tiled_mma(case, inputs, output), barrier()
    mine, tmem = mma.get_slice(rank), allocate(done, case.blocks == 2)
    a_part = mine.partition_A(static(a, case.m, case.k))
    a_layout = cute.slice_(blackwell_helpers.make_smem_layout_a(mma, case[:3], inputs, 1), (None, None, None, 0))
    b_layout = cute.slice_(blackwell_helpers.make_smem_layout_b(mma, case[:3], inputs, 1), (None, None, None, 0))
    b_smem = shared_tensor(inputs, b_layout)
    fill(b_smem, mine.partition_B(static(b, case.n, case.k)))
    if cutlass.const_expr(case.a_in_tmem):
        left = in_tmem(tmem + 256, inputs, mma.make_fragment_A(a_layout.outer.shape).layout)
        global_to_tmem(tcgen05.St32x32bOp(tcgen05.Repetition.x8), a_part, left)
    else:
        a_smem = shared_tensor(inputs, a_layout)
        fill(a_smem, a_part)
        left = mma.make_fragment_A(a_smem)
    right = mma.make_fragment_B(b_smem)
    total = in_tmem(tmem, output, mma.make_fragment_C(mma.partition_shape_C(case[:2])).layout)
    sync()
    if (cute.arch.warp_idx() == 0) & (rank == 0):
        for step in cutlass.range_constexpr(cute.size(right, mode=[2])):
            mma.set(tcgen05.Field.ACCUMULATE, step > 0)
            cute.gemm(mma, total, left[None, None, step], right[None, None, step], total)
        with cute.arch.elect_one():
            tcgen05.commit(done, 3 if case.blocks == 2 else None, mma.op.cta_group)
    cute.arch.mbarrier_wait(done, 0)
    shape = tcgen05.Ld16x256bOp if case.m == 64 else tcgen05.Ld32x32bOp
    operation = shape(tcgen05.Repetition.x2, tcgen05.Pack.PACK_16b_IN_32b if output.width == 16 else tcgen05.Pack.NONE)
    tmem_to_global(operation, total, mine.partition_C(static(c, case.m, case.n)))
    free(tmem, case.blocks == 2)


@pytest.mark.parametrize(
    ("inputs", "output", "case"),
    [
        (torch.bfloat16, torch.float32, Case(128, 64, 64)),
        (torch.bfloat16, torch.float32, Case(128, 24, 32, majors="mn")),
        (torch.float16, torch.float32, Case(64, 32, 16, majors="kn")),
        (torch.float16, torch.float16, Case(128, 32, 32, majors="mk")),
        (torch.float32, torch.float32, Case(128, 64, 16, majors="mn")),
        (torch.float8_e4m3fn, torch.float32, Case(128, 32, 64, majors="mn")),
        (torch.int8, torch.int32, Case(128, 32, 128, majors="kn")),
        (torch.bfloat16, torch.float32, Case(256, 64, 64, blocks=2)),
        (torch.float16, torch.float32, Case(128, 64, 32, blocks=2, majors="mn")),
        (torch.float8_e5m2, torch.float32, Case(256, 32, 32, blocks=2)),
        (torch.bfloat16, torch.float32, Case(128, 32, 32, a_in_tmem=True)),
        (torch.float8_e4m3fn, torch.float32, Case(128, 32, 64, a_in_tmem=True)),
        (torch.float16, torch.float32, Case(256, 32, 32, blocks=2, majors="kn", a_in_tmem=True)),
    ],
    ids=str,
)
def test_product(inputs, output, case):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-3, 4, (rows, case.k), generator=generator).to(inputs) for rows in case[:2])
    c = torch.full(case[:2], 99, dtype=output)
    with simulate("sm_100a") as simulation:
        Launch(product, a, b, c, case, grid=case.blocks, block=THREADS, cluster=case.blocks).run()
    assert f"tcgen05.mma.cta_group::{case.blocks}" in simulation.launches[0].ptx
    assert torch.equal(c.double(), a.double() @ b.double().T)


def accumulator_tile(tmem, dtype):
    """128 rows of 64 elements in tensor memory, with one element to a column."""
    mma = tiled_mma(Case(128, 64, 16), cutlass.Float16, dtype)
    return in_tmem(tmem, dtype, mma.make_fragment_C(mma.partition_shape_C((128, 64))).layout)[(None, None), 0, 0]


@cute.kernel
def round_trip(source: cute.Tensor, target: cute.Tensor, store: Constexpr, load: Constexpr):
    tmem, packed = allocate(barrier(), False), source.element_type.width == 16
    tile, times = accumulator_tile(tmem, source.element_type), tcgen05.Repetition.x2
    unpack = tcgen05.Unpack.UNPACK_32b_IN_16b if packed else tcgen05.Unpack.NONE
    global_to_tmem(getattr(tcgen05, f"St{store}Op")(times, unpack), static(source, 128, 64), tile)
    pack = tcgen05.Pack.PACK_16b_IN_32b if packed else tcgen05.Pack.NONE
    tmem_to_global(getattr(tcgen05, f"Ld{load}Op")(times, pack), tile, static(target, 128, 64))
    free(tmem, False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("store", "load"), [("32x32b", "16x64b"), ("16x64b", "16x128b"), ("16x128b", "16x256b"), ("16x256b", "16x32bx2")]
)
def test_every_shape_of_load_and_store_agrees(store, load, dtype):
    source = torch.randn(128, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    target = torch.zeros_like(source)
    with simulate("sm_100a"):
        Launch(round_trip, source, target, store, load, grid=1, block=THREADS).run()
    assert torch.equal(target, source)


@cute.kernel
def through_copy(source: cute.Tensor, target: cute.Tensor, shape: Constexpr):
    done = barrier()
    tmem, dtype = allocate(done, False), source.element_type
    atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind.K_SW128, dtype)
    staged, tile = shared_tensor(dtype, cute.tile_to_shape(atom, (128, 64), (0, 1))), accumulator_tile(tmem, dtype)
    fill(staged, static(source, 128, 64))
    sync()
    copy = tcgen05.make_s2t_copy(
        cute.make_copy_atom(getattr(tcgen05, f"Cp{shape}Op")(tcgen05.CtaGroup.ONE), dtype), tile
    )
    descriptors = tcgen05.get_s2t_smem_desc_tensor(copy, copy.get_slice(0).partition_S(staged))
    columns = copy.get_slice(0).partition_D(tile)
    if cute.arch.warp_idx() == 0:
        cute.copy(copy, descriptors, columns)
        with cute.arch.elect_one():
            tcgen05.commit(done)
    cute.arch.mbarrier_wait(done, 0)
    tmem_to_global(tcgen05.Ld32x32bOp(tcgen05.Repetition.x64), tile, static(target, 128, 64))
    free(tmem, False)


@pytest.mark.parametrize("shape", ["128x256b", "128x128b"])
def test_copy_from_shared_memory(shape):
    source = torch.arange(128 * 64.0).reshape(128, 64)
    target = torch.zeros_like(source)
    with simulate("sm_100a"):
        Launch(through_copy, source, target, shape, grid=1, block=THREADS).run()
    assert torch.equal(target, source)
