"""Races between blocks in global memory."""

import cutlass.cute as cute
import pytest
import torch

import cute_kernels as ck
from cute_kernels.sim import Finding, Kind, run_ptx
from primitives import mbarrier, smem, tensor_map, tma

# Block b reads word `b + shift`, and writes `b * step` to word `b * pitch`.
PTX = """
.visible .entry blocks(.param .u64 p0, .param .u32 p1, .param .u32 p2, .param .u32 p3) {
    .reg .b32 b, shift, pitch, step, word; .reg .b64 words, at;
    ld.param.u64 words, [p0]; ld.param.u32 shift, [p1]; ld.param.u32 pitch, [p2]; ld.param.u32 step, [p3];
    mov.u32 b, %ctaid.x;
    add.u32 shift, shift, b; mad.wide.u32 at, shift, 4, words; ld.global.u32 word, [at];
    mul.lo.u32 pitch, pitch, b; mul.lo.u32 step, step, b; mad.wide.u32 at, pitch, 4, words; st.global.u32 [at], step;
}"""


def run(shift, pitch, step, ptx=PTX, **options):
    words = torch.full((8,), -1, dtype=torch.int32)
    run_ptx(ptx, 4, 1, [words, shift, pitch, step], **{"global_races": True} | options)
    return words[:4].tolist()


@pytest.mark.parametrize("sm_count", [1, 8])
@pytest.mark.parametrize("cluster", [1, 2])
def test_a_read_of_a_neighbours_word_and_a_clash_of_writes_are_found(sm_count, cluster):
    with pytest.raises(
        Finding, match=rf"reads byte {4 * cluster} of .* written by block \({cluster}, 0, 0\)"
    ) as caught:
        run(1, 1, 1, cluster=cluster, sm_count=sm_count)
    assert caught.value.kind is Kind.GLOBAL_RACE
    with pytest.raises(Finding, match=r"writes byte 0 of the int32 tensor of shape \(8,\), which gets another value"):
        run(4, 0, 1, cluster=cluster, sm_count=sm_count)


def test_what_is_no_race_or_may_be_ordered_passes():
    assert run(0, 1, 1) == [0, 1, 2, 3]
    assert run(4, 0, 0) == [0, -1, -1, -1]
    assert run(1, 1, 1, cluster=4) == run(1, 1, 1, global_races=False) == [0, 1, 2, 3]
    assert run(1, 1, 1, PTX.replace("st.global", "ld.acquire.gpu.global.u32 word, [words]; st.global")) == [0, 1, 2, 3]


@cute.kernel
def move_down(rows, distance):
    tile, loaded, row = smem.dynamic(128), mbarrier.at(smem.dynamic()), cute.arch.block_idx()[0]
    mbarrier.init(loaded, 1)
    mbarrier.arrive_expect(loaded, rows.nbytes)
    tma.load(tile, rows, (0, row), loaded)
    mbarrier.wait(loaded, 0)
    tma.store(rows, (0, row + distance), tile)
    tma.store_commit()
    tma.store_wait()


def test_copies_in_place_race_only_if_they_overlap():
    x = torch.arange(32.0).reshape(4, 8)
    with ck.simulate("sm_90a", global_races=True):
        ck.Launch(move_down, tensor_map.tiled(x, (8, 1)), 2, grid=2, block=1, shared_bytes=256).run()
        assert x[2:].equal(x[:2])
        with pytest.raises(Finding, match=r"(?s)block \(1, 0, 0\).*tma.load.*byte 32 .* block \(0, 0, 0\).*tma.store"):
            ck.Launch(move_down, tensor_map.tiled(x, (8, 1)), 1, grid=2, block=1, shared_bytes=256).run()
