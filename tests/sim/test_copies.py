"""Asynchronous copies against torch's indexing."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from cutlass import TFloat32
from hypothesis import given, settings
from hypothesis import strategies as st

from cute_kernels.sim import Finding, UnsupportedError
from primitives.tensor_map import tiled
from tests.sim.ptx import run, save, wait

TX = "mbarrier::complete_tx::bytes"
DRAIN = "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"


def vector(numbers):
    return f"{{{', '.join(map(str, numbers))}}}"


def into_shared(copy, size):
    return f"""mbarrier.init.shared.b64 [smem], 1; mbarrier.arrive.expect_tx.shared.b64 _, [smem], {size};
    {copy} {wait("smem", 0)}"""


def load(map, start, out, mode="", offsets=""):
    """Fill `out` with the bytes that a tensor copy puts in shared memory."""
    opcode = f"cp.async.bulk.tensor.{len(map.shape)}d.shared::cluster.global{mode}.{TX}"
    body = into_shared(f"{opcode} [smem+1024], [arg0, {vector(start)}], [smem]{offsets};", out.nbytes)
    body += f"cp.async.bulk.global.shared::cta.bulk_group [arg1], [smem+1024], {out.nbytes}; {DRAIN}"
    run(body, map, out, block=1, shared=1024 + out.nbytes, target="sm_100a")
    return out


def store(map, start, tile, opcode="cp.async.bulk.tensor.2d.global.shared::cta.bulk_group"):
    body = into_shared(
        f"cp.async.bulk.shared::cluster.global.{TX} [smem+1024], [arg1], {tile.nbytes}, [smem];", tile.nbytes
    )
    body += f"{opcode} [arg0, {vector(start)}], [smem+1024]; {DRAIN}"
    run(body, map, tile, block=1, shared=1024 + tile.nbytes, target="sm_100a")


def counting(*shape):
    return torch.arange(1.0, torch.Size(shape).numel() + 1).reshape(shape)


dimensions = st.tuples(st.integers(1, 5), st.integers(-3, 5), st.integers(1, 4), st.integers(1, 3))


@settings(max_examples=60, deadline=None)
@given(st.lists(dimensions, max_size=4), st.integers(1, 12), st.integers(-2, 3), st.booleans())
def test_a_tiled_load_is_a_slice_of_the_padded_tensor(outer, width, column, nan_fill):
    sizes, start, box, steps = zip((width, 4 * column, 8, 1), *outer, strict=True)
    tensor = counting(*sizes[:0:-1], 12)[..., :width]
    padded = F.pad(tensor, [8, 20] + [3, 8] * len(outer), value=torch.nan if nan_fill else 0)
    ranges = [
        slice(s + pad, s + pad + b, step) for s, b, step, pad in zip(start, box, steps, [8, 3, 3, 3, 3], strict=False)
    ]
    expected = padded[tuple(ranges[::-1])]
    found = load(tiled(tensor, box, steps=steps, nan_fill=nan_fill), start, torch.full(expected.shape, -1.0))
    assert torch.equal(found.nan_to_num(-7), expected.nan_to_num(-7))


@settings(max_examples=40, deadline=None)
@given(st.integers(1, 3), st.integers(0, 2), st.integers(0, 8), st.integers(0, 5))
def test_im2col_is_a_tap_of_unfold(stride, padding, tap, first):
    x = counting(2, 7, 9, 4)
    patches = F.unfold(x.permute(0, 3, 1, 2), 3, padding=padding, stride=stride).reshape(2, 4, 9, -1)
    pixels = F.pad(patches[:, :, tap].transpose(1, 2).reshape(-1, 4), (0, 0, 0, 64))
    corners = (-padding,) * 2, (padding - 2,) * 2
    map = dataclasses.replace(tiled(x, (4, 1, 1, 1)), box=(4, 64), steps=(1, stride, stride, 1), corners=corners)
    row, column = divmod(first, (6 + 2 * padding) // stride + 1)
    start = 0, column * stride - padding, row * stride - padding, 0
    found = load(map, start, torch.full((64, 4), -1.0), ".im2col", f", {vector([tap % 3, tap // 3])}")
    assert torch.equal(found, pixels[first : first + 64])


def test_a_tf32_map_rounds_what_it_loads():
    x = torch.tensor([1 + 2**-10, 1 + 2**-12, 1 + 3 * 2**-12, -3.0])
    found = load(dataclasses.replace(tiled(x, (4,)), dtype=TFloat32), [0], torch.zeros(4))
    assert found.tolist() == [1 + 2**-10, 1, 1 + 2**-10, -3]


def test_a_store_is_clipped_in_units_of_16_bytes():
    buffer, tile = torch.zeros(4, 16), counting(4, 8)
    store(tiled(buffer[:3, :5], (8, 4)), (4, 1), tile)
    assert torch.equal(buffer, F.pad(tile[:2, :4], (4, 8, 1, 1)))


def test_a_spill_past_the_allocation_is_found():
    with pytest.raises(Finding, match="runs 12 bytes past the storage"):
        store(tiled(torch.zeros(1, 5), (8, 1)), (0, 0), counting(1, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_a_scattered_sum_adds_repeated_rows(dtype):
    out, tile = torch.ones(3, 8, dtype=dtype), counting(4, 8).to(dtype)
    opcode = "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.tile::scatter4.bulk_group"
    store(tiled(out, (8, 1)), (0, 2, 0, 2, 9), tile, opcode)
    assert torch.equal(out, 1 + torch.stack([tile[1], 0 * tile[0], tile[0] + tile[2]]))


@pytest.mark.parametrize(("start", "message"), [((0, -1), "none below 0"), ((2, 0), "multiple of 16")])
def test_illegal_coordinates_are_found(start, message):
    with pytest.raises(Finding, match=message):
        store(tiled(torch.zeros(4, 8), (8, 1)), start, counting(1, 8))


def test_a_foreign_tensor_map_is_refused_by_name():
    with pytest.raises(UnsupportedError, match=r"(?s)kernel example.*primitives\.tensor_map"):
        run(f"cp.async.bulk.tensor.1d.shared::cluster.global.{TX} [smem], [arg0, {{0}}], [smem];", torch.zeros(32))


def test_bytes_that_were_never_expected_are_found():
    body = f"""mbarrier.init.shared.b64 [smem], 1;
    cp.async.bulk.shared::cluster.global.{TX} [smem+16], [arg0], 16, [smem];
    mbarrier.try_wait.parity.shared.b64 p0, [smem], 0; mbarrier.try_wait.parity.shared.b64 p0, [smem], 0;"""
    with pytest.raises(Finding, match=r"wrong byte count.*expects 0 bytes, of which copies have delivered 16"):
        run(body, torch.zeros(4), block=1, shared=32)


def test_a_bulk_sum_into_another_block():
    body = f"""mbarrier.init.shared.b64 [smem], 1; add.u32 r1, rank, 1; mov.b32 r2, 100;
    st.shared.v4.b32 [smem+16], {{r1, r1, r1, r1}}; st.shared.v4.b32 [smem+32], {{r2, r2, r2, r2}}; fence.proxy.async;
    barrier.cluster.arrive; barrier.cluster.wait; xor.b32 r1, rank, 1; mapa.shared::cluster.u32 r3, smem, r1;
    cp.reduce.async.bulk.shared::cluster.shared::cta.{TX}.add.u32 [r3+32], [smem+16], 16, [r3];
    mbarrier.arrive.expect_tx.shared.b64 _, [smem], 16; {wait("smem", 0)} ld.shared.b32 r0, [smem+44]; {save("r0")}
    barrier.cluster.arrive; barrier.cluster.wait;"""
    out = torch.zeros(2, dtype=torch.int32)
    run(body, out, grid=2, block=1, shared=48, cluster=2)
    assert out.tolist() == [102, 101]


def test_cp_async_fills_with_zeros_and_arrives_on_a_barrier():
    body = f"""setp.eq.u32 p0, tid, 0; @p0 mbarrier.init.shared.b64 [smem], 5; bar.sync 0;
    mad.lo.u32 r1, tid, 16, smem; shl.b32 r2, tid, 2; cp.async.cg.shared.global [r1+16], [arg1], 16, r2;
    cp.async.mbarrier.arrive.noinc.shared.b64 [smem]; {wait("smem", 0)}
    ld.shared.v4.b32 {{r4, r5, r6, r7}}, [r1+16];
    mad.wide.u32 x0, tid, 16, arg0; st.global.v4.b32 [x0], {{r4, r5, r6, r7}};"""
    out = torch.full((5, 4), -1.0)
    run(body, out, counting(4), block=5, shared=96)
    assert torch.equal(out, counting(4).expand(5, 4).tril(-1))
