"""What a warp does in registers: matrix moves, `mma.sync`, packed floats and the thread helpers."""

import itertools

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Float16, Int32
from hypothesis import strategies as st

from cute_kernels.testing import Guarded, assert_equal, random_values, small_integers, strategies
from cute_kernels.testing.fixtures import fuzz
from primitives import matrix, packed, smem, threads, warp_mma
from tests.primitives.support import (
    Tile,
    data,
    download,
    fetch,
    operand_fragments,
    put,
    run,
    signs,
    swizzled,
    thread,
    upload,
    warp_accumulator_fragments,
)

F16, BF16, F32, I32 = torch.float16, torch.bfloat16, torch.float32, torch.int32
FORMS = list(itertools.product((1, 2, 4), (False, True)))
row_choices = st.permutations(range(64)).map(lambda rows: torch.tensor(rows[:32], dtype=I32))


def named_row(rows, swizzle, offset=0):
    """One of the 64 16-byte pieces of a swizzled tile."""
    tile = smem.tensor(data(offset), Float16, (8, 64), (1, 8), swizzle)
    return tile[None, rows[thread()]]


def held_by_lanes(matrices, transpose):
    return operand_fragments((matrices.mT if transpose else matrices).transpose(0, 1).flatten(1).repeat(1, 2), 1, 8)[
        :, : 2 * len(matrices)
    ]


@cute.kernel
def load_matrices(image, rows, out, swizzle: cutlass.Constexpr):
    upload(image)
    for i in cutlass.range_constexpr(len(FORMS)):
        fragment = cute.make_rmem_tensor(2 * FORMS[i][0], Float16)
        matrix.load(fragment, named_row(rows, swizzle), transpose=FORMS[i][1])
        put(out[i, thread(), None], 0, fragment)


@pytest.mark.backends("sm_80")
@pytest.mark.parametrize("swizzle", [0, 128])
@fuzz(rows=row_choices, seed=strategies.seeds())
def test_ldmatrix(backend, swizzle, rows, seed):
    values, out = random_values((64, 8), F16, seed=seed), torch.zeros(6, 32, 8, dtype=F16, device=backend.device)
    run(load_matrices, swizzled(values, swizzle).to(backend.device), rows.to(backend.device), out, swizzle, block=32)
    for got, (count, transpose) in zip(out, FORMS, strict=True):
        assert_equal(got[:, : 2 * count], held_by_lanes(values[rows].view(4, 8, 8)[:count], transpose))


@cute.kernel
def store_matrices(zeros, rows, fragments, out):
    upload(zeros)
    for i in cutlass.range_constexpr(len(FORMS)):
        fragment = fetch(fragments[i, thread(), None], 0, 2 * FORMS[i][0])
        matrix.store(named_row(rows, 64, 1024 * i), fragment, transpose=FORMS[i][1])
    threads.sync_warp()
    download(out)


@fuzz(rows=row_choices, seed=strategies.seeds())
def test_stmatrix(backend, rows, seed):
    values, expected = random_values((4, 8, 8), F16, seed=seed), torch.zeros(6, 64, 8, dtype=F16)
    fragments = torch.stack([held_by_lanes(values, transpose) for _, transpose in FORMS]).to(backend.device)
    zeros, out = torch.zeros(2, 1, 6 * 1024, dtype=torch.uint8, device=backend.device)
    run(store_matrices, zeros[0], rows.to(backend.device), fragments, out, block=32)
    for tile, (count, _) in zip(expected, FORMS, strict=True):
        tile[rows[: 8 * count]] = values[:count].flatten(0, 1)
    assert_equal(out[0], swizzled(expected, 64))


@cute.kernel
def multiply(sums, a, b, left: cutlass.Constexpr, right: cutlass.Constexpr):
    acc = fetch(sums, thread(), left.rows * right.rows // 32)
    a_part, b_part = (fetch(x, thread(), tile.rows * tile.depth // 32) for x, tile in ((a, left), (b, right)))
    warp_mma.mma(acc, a_part, b_part.load(), signed=signs(left, right))
    put(sums, thread(), acc)


def check_product(backend, sums, left, right, seed):
    a, b, before = (
        left.values(seed),
        right.values(seed + 1),
        small_integers((left.rows, right.rows), sums, seed=seed + 2),
    )
    parts = warp_accumulator_fragments(before), operand_fragments(a, 1, 16), operand_fragments(b, 1, 8)
    acc, *inputs = (part.flatten().to(backend.device) for part in parts)
    run(multiply, acc, *inputs, left, right, block=32)
    assert_equal(acc.view(32, -1), warp_accumulator_fragments(a.double() @ b.double().T + before))


@pytest.mark.backends("sm_80")
@pytest.mark.parametrize(
    ("sums", "left", "right"),
    [
        (F32, Tile(BF16, 16, 16), Tile(BF16, 8, 16)),
        (F32, Tile(F16, 32, 64), Tile(F16, 16, 64)),
        (F16, Tile(F16, 32, 16), Tile(F16, 32, 16)),
        (F32, Tile(F32, 16, 16), Tile(F32, 16, 16)),
        (I32, Tile(torch.int8, 32, 64), Tile(torch.uint8, 8, 64)),
    ],
)
@fuzz(simulated=2, gpu=5, seed=strategies.seeds())
def test_mma_sync(backend, sums, left, right, seed):
    check_product(backend, sums, left, right, seed)


@pytest.mark.backends("sm_89")
def test_mma_sync_of_fp8(backend):
    check_product(backend, F32, Tile(torch.float8_e4m3fn, 16, 64), Tile(torch.float8_e5m2, 16, 64), 0)


@cute.kernel
def pair_arithmetic(inputs, out):
    a, b, c = (fetch(inputs[i, None], thread(), 4) for i in (0, 1, 2))
    results = packed.add(a, b), packed.mul(a.load(), b), packed.fma(a, b, [c[0], c[1], c[2], c[3]]), packed.neg(a)
    for i in cutlass.range_constexpr(4):
        c.store(results[i])
        put(out[i, None], thread(), c)


@pytest.mark.backends("sm_80", "sm_100a")
@fuzz(seed=strategies.seeds())
def test_packed_floats(backend, seed):
    inputs = random_values((3, 512), F32, device=backend.device, seed=seed)
    out = Guarded((4, 512), F32, device=backend.device)
    run(pair_arithmetic, inputs, out.tensor)
    a, b, c = inputs.double()
    assert_equal(out.tensor, torch.stack([a + b, a * b, a * b + c, -a]))


@cute.kernel
def fill_vectors(integers, floats, halves):
    values = [thread() + i for i in (0, 1, 2, 3, 4, 5, 6, 7)]
    put(integers, thread(), packed.int32x8(values))
    put(floats, thread(), packed.float32x8(values))
    put(halves, thread(), packed.bfloat16x8(values))


@pytest.mark.backends("sm_80")
def test_small_vectors(backend):
    outs = [Guarded((256,), dtype, device=backend.device) for dtype in (I32, F32, BF16)]
    run(fill_vectors, *(out.tensor for out in outs), block=32)
    for out in outs:
        assert_equal(out.tensor.view(32, 8), torch.arange(32)[:, None] + torch.arange(8))
        out.check()


@cute.kernel
def hand_over(out):
    """The first warpgroup passes numbers to the second through a named barrier."""
    box = smem.tensor(data(), Int32, 128, 1)
    if thread() < 128:
        box[thread()] = threads.shuffle(thread(), 31 - threads.lane_index())
        threads.arrive(3, 256)
    else:
        threads.sync(3, 256)
        out[0, thread() - 128] = box[thread() - 128]
        out[1, thread() - 128] = threads.warp_index()
        out[3, thread() - 128] = threads.settled(thread())
        out[2, thread() - 128] = Int32(threads.elect())


def test_thread_helpers(backend):
    out = torch.zeros(4, 128, dtype=I32, device=backend.device)
    run(hand_over, out, block=256)
    assert_equal(out[:2], torch.stack([torch.arange(128) ^ 31, torch.arange(128) // 32 + 4]))
    assert out[2].view(4, 32).sum(1).tolist() == [1] * 4
    assert_equal(out[3], torch.arange(128, 256))
