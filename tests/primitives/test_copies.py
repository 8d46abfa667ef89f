"""Copies without a tensor map, reductions, and the barriers that show their end."""

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Float32, Int32
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.testing import Guarded, assert_equal, random_values, small_integers, strategies
from cute_kernels.testing.fixtures import fuzz
from primitives import atomic, bulk, cache, cluster, cp_async, grid, mbarrier, memory, smem, threads, tma
from primitives.ring import Ring
from tests.primitives.support import (
    barrier,
    data,
    download,
    fetch,
    piece,
    run,
    set_up_barriers,
    thread,
    typed,
    upload,
    wait,
)

SIZE = 4096
byte_counts = strategies.sizes((128, 1024), minimum=16, maximum=SIZE, multiple=16)


def random_bytes(backend, seed, *shape):
    return random_values(shape, torch.uint8, device=backend.device, seed=seed)


@cute.kernel
def copy_a_piece_each(before, source, valid, out, nbytes: cutlass.Constexpr):
    """A thread whose `valid` is negative copies nothing."""
    set_up_barriers(1, 128)
    upload(before)
    to, start = smem.element(data(), thread(), nbytes), piece(source, thread(), nbytes)
    if cutlass.const_expr(valid is not None):
        count = valid[thread()]
        cp_async.copy(
            to, start, nbytes, valid=cutlass.max(count, 0), l2_fetch=0, policy=cache.policy(), when=count >= 0
        )
        cp_async.arrive(barrier())
        wait(barrier())
    else:
        cp_async.copy(to, start, nbytes)
        cp_async.commit()
        cp_async.commit()
        cp_async.wait(1)
        threads.sync()
    download(out)


@pytest.mark.backends("sm_80")
@pytest.mark.parametrize(("nbytes", "partial"), [(16, False), (16, True), (8, True), (4, False)])
@fuzz(simulated=2, gpu=10, seed=strategies.seeds())
def test_cp_async(backend, nbytes, partial, seed):
    before, source = random_bytes(backend, seed, 2, 128, nbytes)
    valid = random_values((128, 1), torch.int32, device=backend.device, seed=seed) % (nbytes + 2) - 1
    out = torch.zeros(1, 128 * nbytes, dtype=torch.uint8, device=backend.device)
    run(copy_a_piece_each, before.flatten(), source.flatten(), valid.flatten() if partial else None, out, nbytes)
    cut = torch.where(valid < 0, before, source * (torch.arange(nbytes, device=backend.device) < valid))
    assert_equal(out.view(128, nbytes), cut if partial else source)


@cute.kernel
def load_bytes(before, source, nbytes, mask, out):
    set_up_barriers(1)
    upload(before)
    cluster.sync()
    if thread() == 0:
        mbarrier.arrive_expect(barrier(), (mask >> cluster.rank() & 1) * nbytes)
        if cluster.rank() == cluster.size() - 1:
            bulk.prefetch(source, nbytes, policy=cache.EVICT_LAST)
            bulk.copy(
                data(), source, nbytes, barrier=barrier(), multicast=mask, policy=cache.policy("evict_first", 0.5)
            )
    wait(barrier())
    download(out)
    cluster.sync()


@fuzz(nbytes=byte_counts, mask=st.integers(1, 15), seed=strategies.seeds())
def test_bulk_multicast(backend, nbytes, mask, seed):
    before, source = random_bytes(backend, seed, 2, SIZE)
    out = torch.zeros(4, SIZE, dtype=torch.uint8, device=backend.device)
    run(load_bytes, before, source, nbytes, mask, out, cluster=4)
    landed = torch.cat([source[:nbytes], before[nbytes:]])
    assert_equal(out, torch.stack([landed if mask >> i & 1 else before for i in range(4)]))


@cute.kernel
def pass_round(source, copied, sums, nbytes):
    """Each block loads a row and sends it to its peer, which stores `nbytes` of it and adds them to `sums`."""
    own, received = typed(data(), Float32, SIZE // 4), typed(data(SIZE), Float32, SIZE // 4)
    set_up_barriers(2)
    cluster.sync()
    if thread() == 0:
        mbarrier.arrive_expect(barrier(0), SIZE)
        bulk.prefetch(piece(source, cluster.rank(), SIZE // 4))
        bulk.copy(own, piece(source, cluster.rank(), SIZE // 4), barrier=barrier(0))
        wait(barrier(0))
        mbarrier.arrive_expect(cluster.peer(barrier(1)), SIZE)
        bulk.copy(cluster.peer(received), own, barrier=cluster.peer(barrier(1)))
        wait(barrier(1), across_cluster=True)
        bulk.copy(copied[cluster.rank(), None], received, nbytes)
        bulk.reduce_add(sums, received, nbytes, policy=cache.EVICT_NORMAL)
        tma.store_commit()
        tma.store_wait()
    cluster.sync()


@fuzz(nbytes=byte_counts, seed=strategies.seeds())
def test_bulk_copies_in_every_direction(backend, nbytes, seed):
    values = small_integers((5, SIZE // 4), torch.float32, device=backend.device, seed=seed, limit=1000)
    source, wanted = values[:4].flatten(), values[:, : nbytes // 4]
    copied = Guarded((4, nbytes // 4), torch.float32, device=backend.device)
    sums = Guarded((nbytes // 4,), torch.float32, device=backend.device, values=wanted[4])
    run(pass_round, source, copied.tensor, sums.tensor, nbytes, cluster=4)
    assert_equal(copied.tensor, wanted[[1, 0, 3, 2]])
    assert_equal(sums.tensor, wanted.sum(0))
    copied.check()
    sums.check()


@cute.kernel
def send_registers(values, shift, out):
    set_up_barriers(1)
    cluster.sync()
    if thread() == 0:
        mbarrier.arrive_expect(barrier(), 128 * 16)
    target, value = (
        (cluster.rank() + shift) & 3,
        fetch(values[cluster.rank(), None], thread(), 128 // values.element_type.width),
    )
    cluster.store_async(
        cluster.peer(smem.element(data(), thread(), 16), target), value, cluster.peer(barrier(), target)
    )
    wait(barrier(), across_cluster=True)
    download(out)
    cluster.sync()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@fuzz(shift=st.integers(0, 3), seed=strategies.seeds())
def test_st_async(backend, dtype, shift, seed):
    values = random_values((4, 2048 // dtype.itemsize), dtype, device=backend.device, seed=seed)
    out = torch.zeros_like(values)
    run(send_registers, values, shift, out.view(torch.uint8), cluster=4)
    assert_equal(out, values.roll(shift, 0))


@cute.kernel
def add_rows(values, targets, sums, width: cutlass.Constexpr):
    policy = cache.policy() if cutlass.const_expr(width != 2) else None
    atomic.add(piece(sums, targets[thread()], width), fetch(values, thread(), width), policy=policy)


@pytest.mark.parametrize("width", [1, 2, 4])
@fuzz(simulated=2, gpu=10, seed=strategies.seeds())
def test_vector_reduction(backend, width, seed):
    values = small_integers((128, width), torch.float32, device=backend.device, seed=seed)
    targets = random_values((128,), torch.int32, device=backend.device, seed=seed) % 10
    sums = Guarded((10 * width,), torch.float32, device=backend.device, values=values[:10].flatten())
    run(add_rows, values.flatten(), targets, sums.tensor, width)
    assert_equal(sums.tensor.view(10, width), values[:10].index_add(0, targets, values))
    sums.check()


@cute.kernel
def keep_positive(values, out):
    memory.store_if(values[thread()] > 0, out.iterator + thread(), values[thread()])


@pytest.mark.backends("sm_80")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_predicated_store(backend, dtype):
    values, out = random_values((128,), dtype, device=backend.device), Guarded((128,), dtype, device=backend.device)
    run(keep_positive, values, out.tensor)
    assert_equal(out.tensor, values.where(values > 0, torch.nan))
    out.check()


@cute.kernel
def keep_odd_rows(values, out, count: cutlass.Constexpr):
    grid.follow_previous()
    start = cute.assume(thread() * count, divby=count)
    row = memory.load_if(thread() & 1 == 1, values.iterator + start, count)
    memory.store_if(thread() < 100, out.iterator + start, row, policy=cache.policy("evict_first"))


@pytest.mark.backends("sm_80")
@pytest.mark.parametrize(
    ("dtype", "count"), [(torch.int8, 1), (torch.int8, 2), (torch.float16, 1), (torch.float16, 8), (torch.float64, 1)]
)
def test_predicated_vectors(backend, dtype, count):
    values = random_values((128, count), dtype, device=backend.device)
    out = Guarded((100 * count,), dtype, device=backend.device)
    run(keep_odd_rows, values.flatten(), out.tensor, count)
    values[::2] = 0
    assert_equal(out.tensor.view(100, count), values[:100])
    out.check()


@cute.kernel
def running_sums(source, out, stages):
    """A producer warp feeds rows through a ring to a consumer warp."""
    ring, cursor, total = Ring.at(smem.dynamic(), stages), Ring.start(), Int32(0)
    if thread() < stages:
        ring.init_stage(thread(), releases=32)
        mbarrier.fence_init()
    threads.sync()
    grid.wait_for_previous()
    grid.launch_dependents()
    for row in range(source.shape[0]):
        stage = typed(smem.element(data(), cursor.stage, 128), Int32, 32)
        if thread() == 32:
            bulk.copy(stage, source[row, None], barrier=ring.acquire(cursor, 128))
        elif thread() < 32:
            ring.wait_full(cursor)
            total += stage[thread()]
            out[row, thread()] = total
            ring.release(cursor.stage)
        cursor = ring.next(cursor)


@fuzz(rows=st.integers(1, 40), stages=st.integers(1, 5), seed=strategies.seeds())
def test_a_ring_in_dependent_launches(backend, rows, stages, seed):
    source = small_integers((rows, 32), torch.int32, device=backend.device, seed=seed)
    once, twice = torch.zeros_like(source), torch.zeros_like(source)
    for ends in ((source, once), (once, twice)):
        ck.Launch(running_sums, *ends, stages, grid=1, block=64, shared_bytes=2048, dependent=True).run()
    assert_equal(twice, source.cumsum(0).cumsum(0))
