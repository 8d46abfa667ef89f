"""The layouts that are drawn are those of the real instructions."""

import cutlass
import cutlass.cute as cute
import numpy as np
import pytest
import torch
from cutlass import Int16, Int32

from cute_kernels.testing import assert_equal, random_values
from primitives import layouts, matrix, mbarrier, smem, tensor_map, threads, tma, tmem
from tests.primitives.support import (
    accumulator_fragments,
    as_bytes,
    barrier,
    data,
    download,
    fetch,
    operand_fragments,
    put,
    run,
    set_up_barriers,
    thread,
    upload,
    wait,
)


def numbered(*shape, dtype=torch.int16, device="cpu"):
    return torch.arange(1, 1 + np.prod(shape), device=device).reshape(shape).to(dtype)


def held(layout, values):
    """Each thread's elements of `values`, as the layout has it."""
    rows, columns = layout.positions()
    return values[torch.from_numpy(rows.copy()), torch.from_numpy(columns.copy())]


@cute.kernel
def load_matrices(image, out, layout: cutlass.Constexpr, transpose: cutlass.Constexpr):
    """Writes each element where the layout says that it came from."""
    upload(image)
    fragment = cute.make_rmem_tensor(layout.elements, Int16)
    matrix.load(fragment, smem.element(data(), 2 * (thread() & 15) + (thread() >> 4), 16), transpose=transpose)
    for i in cutlass.range_constexpr(layout.elements):
        out[layout.position(thread(), i)] = fragment[i]


@pytest.mark.parametrize(("count", "transpose"), [(1, True), (2, False), (4, False), (4, True)])
def test_a_kernel_can_undo_ldmatrix_with_its_layout(backend, count, transpose):
    tile, (rows, columns) = numbered(16, 16, device=backend.device), {1: (8, 8), 2: (16, 8), 4: (16, 16)}[count]
    out = torch.zeros(rows, columns, dtype=torch.int16, device=backend.device)
    run(load_matrices, as_bytes(tile), out, layouts.ldmatrix(count, transpose=transpose), transpose, block=32)
    assert_equal(out, tile[:rows, :columns])


@pytest.mark.parametrize("warps", [1, 4])
@pytest.mark.parametrize(
    ("kind", "dtype"), [(cutlass.Int8, torch.int8), (cutlass.Int16, torch.int16), (cutlass.Float32, torch.int32)]
)
def test_multiplies_have_the_layouts_that_their_own_tests_use(warps, kind, dtype):
    sums = numbered(16 * warps, 24)
    assert_equal(held(layouts.accumulator(24, warps=warps), sums), accumulator_fragments(sums, warps))
    a, b = (random_values((rows, 32 // dtype.itemsize), dtype) for rows in (16 * warps, 8))
    assert_equal(held(layouts.operand_a(kind, warps=warps), a), operand_fragments(a, warps, 16))
    assert_equal(held(layouts.operand_b(kind), b), operand_fragments(b, 1, 8))


@cute.kernel
def load_tensor_memory(values, out, shapes: cutlass.Constexpr):
    tmem.allocate(smem.dynamic(), 32)
    threads.sync()
    memory, fragment = tmem.allocated(smem.dynamic()), cute.make_rmem_tensor(8, Int32)
    tmem.store(memory, fetch(values, thread(), 16))
    tmem.wait_store()
    for i, shape in enumerate(shapes):
        tmem.load(fragment, memory, shape=shape)
        tmem.wait_load(fragment)
        put(out, 32 * i + thread(), fragment)
    tmem.free(memory, 32)


@pytest.mark.backends("sm_100a")
def test_tensor_memory_loads(backend):
    shapes, values = ("32x32b", "16x64b", "16x128b", "16x256b"), numbered(32, 16, dtype=torch.int32)
    out = torch.zeros(4, 32, 8, dtype=torch.int32, device=backend.device)
    run(load_tensor_memory, values.to(backend.device), out, shapes, block=32)
    assert_equal(out, torch.stack([held(layouts.tensor_memory(shape, 8), values) for shape in shapes]))


@cute.kernel
def load_tile(source, out):
    set_up_barriers(1)
    if thread() == 0:
        mbarrier.arrive_expect(barrier(), source.nbytes)
        tma.load(data(), source, (0, 0), barrier())
    wait(barrier())
    download(out)


@pytest.mark.parametrize(("swizzle", "columns", "conflicts"), [(0, 64, 8), (32, 16, 1), (64, 32, 1), (128, 64, 1)])
def test_a_tile_lies_where_tma_puts_it(backend, swizzle, columns, conflicts):
    source = numbered(20, columns, device=backend.device)
    map = tensor_map.tiled(source, (columns, 20), swizzle=swizzle)
    out = torch.zeros(1, map.nbytes, dtype=torch.uint8, device=backend.device)
    run(load_tile, map, out)
    offsets = torch.from_numpy(map.tile_layout.offset(*np.indices(source.shape)))
    assert_equal(out[0].view(torch.int16).cpu()[offsets // 2], source)
    assert map.tile_layout.conflicts() == conflicts


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layouts.ldmatrix(3), "count is 3; use one of 1, 2, 4"),
        (lambda: layouts.accumulator(12), "n is 12"),
        (lambda: layouts.operand_a(cutlass.Float64), "width of dtype is 64"),
        (lambda: layouts.tensor_memory("16x256b", 2), "registers is 2; use one of 4, 8"),
        (lambda: layouts.TileLayout(8, 4), "multiple of 16 bytes"),
        (lambda: layouts.TileLayout(8, 64, swizzle=16), "swizzle is 16"),
    ],
)
def test_impossible_layouts_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
