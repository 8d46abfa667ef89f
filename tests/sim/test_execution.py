"""Control flow, collectives, memory spaces and the launch interface."""

import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cute_kernels.runtime.device import simulator
from cute_kernels.sim import Finding, Kind, UnsupportedError, run_ptx, simulate
from tests.sim.ptx import kernel, run, save, wait


def results(body, threads=64, grid=1, **options):
    """The value of r0 in each thread."""
    out = torch.full((grid * threads,), -1, dtype=torch.int32)
    run(body + save("r0"), out, grid=grid, block=threads, **options)
    return out.tolist()


def structured(children):
    block = st.lists(children, max_size=3)
    return st.tuples(st.just("if"), st.integers(1, 127), block, block) | st.tuples(
        st.just("loop"), st.integers(0, 5), block
    )


programs = st.lists(
    st.recursive(st.tuples(st.sampled_from(["add", "guarded"]), st.integers(1, 99)), structured, max_leaves=8),
    max_size=4,
)


def to_ptx(program):
    text = ""
    for verb, n, *blocks in program:
        first, second = (*map(to_ptx, blocks), "", "")[:2]
        text += {
            "add": f"mad.lo.u32 r0, r0, 3, {n};",
            "guarded": f"setp.lt.u32 p0, tid, {n}; @p0 add.u32 r0, r0, tid;",
            "if": f"{{ add.u32 r1, r0, tid; and.b32 r1, r1, {n}; setp.eq.u32 p0, r1, 0;"
            f"@p0 bra NO; {first} bra END; NO: {second} END: }}",
            "loop": f"{{ .reg .b32 n; bfe.u32 n, tid, {n}, 2; TOP: setp.eq.u32 p0, n, 0;"
            f"@p0 bra END; {first} sub.u32 n, n, 1; bra TOP; END: }}",
        }[verb]
    return text


def by_hand(program, tid, value):
    for verb, n, *blocks in program:
        if verb == "if":
            value = by_hand(blocks[not (value + tid) & n], tid, value)
        elif verb == "loop":
            for _ in range(tid >> n & 3):
                value = by_hand(blocks[0], tid, value)
        else:
            value = value * 3 + n if verb == "add" else value + tid * (tid < n)
    return value


@settings(max_examples=150, deadline=None)
@given(programs)
def test_divergent_threads_compute_what_each_would_alone(program):
    found = results(f"mov.u32 r0, 1; {to_ptx(program)} shfl.sync.bfly.b32 r0, r0, 1, 31, -1; and.b32 r0, r0, 0xFFFFF;")
    assert found == [by_hand(program, tid ^ 1, 1) & 0xFFFFF for tid in range(64)]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.up.b32 r0, tid, 3, 0, -1;", lambda t: t - 3 if t % 32 >= 3 else t),
        ("shfl.sync.down.b32 r0|p0, tid, 2, 0x181F, -1; @!p0 mov.b32 r0, 99;", lambda t: t + 2 if t % 8 < 6 else 99),
        ("shfl.sync.idx.b32 r0, tid, 21, 0x101F, -1;", lambda t: t // 16 * 16 + 5),
        ("setp.lt.u32 p0, tid, 35; vote.sync.ballot.b32 r0, p0, -1;", lambda t: -1 if t < 32 else 7),
        ("setp.lt.u32 p0, tid, 35; vote.sync.all.pred p1, p0, -1; selp.b32 r0, 1, 0, p1;", lambda t: t < 32),
        ("elect.sync _|p0, -1; selp.b32 r0, 1, 0, p0;", lambda t: t % 32 == 0),
        ("redux.sync.add.u32 r0, tid, -1;", lambda t: 496 + t // 32 * 1024),
        ("and.b32 r1, tid, 16; shl.b32 r1, 0xFFFF, r1; redux.sync.min.u32 r0, tid, r1;", lambda t: t // 16 * 16),
        ("shr.u32 r1, tid, 2; match.any.sync.b32 r0, r1, -1; clz.b32 r0, r0;", lambda t: 28 - t % 32 // 4 * 4),
        ("mov.b32 r0, 0; setp.lt.u32 p0, tid, 4; @p0 activemask.b32 r0;", lambda t: 15 * (t < 4)),
        ("setp.lt.u32 p0, tid, 37; bar.red.popc.u32 r0, 1, p0;", lambda t: 37),
        ("mov.u32 r0, %lanemask_lt;", lambda t: 2 ** (t % 32) - 1),
        (
            "shl.b32 r1, tid, 1; mad.lo.u32 r1, r1, 0x10001, 0x10000;"
            "movmatrix.sync.aligned.m8n8.trans.b16 r0, r1; and.b32 r0, r0, 63;",
            lambda t: t % 4 * 16 + t % 32 // 4,
        ),
    ],
)
def test_collectives(body, expected):
    assert results(body) == [expected(tid) for tid in range(64)]


def test_a_jump_table():
    body = """rem.u32 r1, tid, 3; mov.u32 r0, 0; TABLE: .branchtargets TWO, NONE, ONE; brx.idx r1, TABLE;
    TWO: add.u32 r0, r0, 1; ONE: add.u32 r0, r0, 1; NONE: shfl.sync.bfly.b32 r0, r0, 0, 31, -1;"""
    assert results(body) == [(2, 0, 1)[tid % 3] for tid in range(64)]


def test_a_narrowing_read_on_one_side_of_a_branch():
    body = """mov.u32 r0, 7; setp.lt.u32 p0, tid, 9; @p0 bra JOIN; cvt.u32.u8 r0, tid;
    JOIN: vote.sync.any.pred p1, !p0, -1; cvt.u32.u8 r0, r0;"""
    assert results(body) == [7] * 9 + list(range(9, 64))


REVERSE = """
mad.lo.u32 r1, rank, 100, tid; mad.lo.u32 r2, tid, 2, smem; st.shared.u16 [r2], r1;
and.b32 r3, tid, 1; setp.eq.u32 p0, r3, 0; @p0 bra EVEN;
barrier.sync 0; bra READ;
EVEN: barrier.sync 0;
READ: mad.lo.s32 r2, tid, -2, smem; ld.shared.u16 r0, [r2+158];
"""


def test_many_blocks_have_their_own_shared_memory_and_barriers():
    assert results(REVERSE, 80, 300, shared=160) == [100 * b + 79 - t for b in range(300) for t in range(80)]


def test_a_barrier_does_not_wait_for_threads_that_have_exited():
    found = results("setp.ge.u32 p0, tid, 40; @p0 ret; bar.sync 0; mov.u32 r0, 5;", 128)
    assert found == [5] * 40 + [-1] * 88


def test_generic_addresses_reach_every_space():
    body = """
    .local .align 4 .b8 stack[8];
    st.local.u32 [stack+4], 11; st.shared.u32 [smem], 22; bar.sync 0;
    cvta.local.u64 x0, stack; add.u64 x0, x0, 4; cvt.u64.u32 x1, smem; cvta.shared.u64 x1, x1; cvta.const.u64 x2, table;
    setp.eq.u32 p0, tid, 1; @p0 mov.u64 x0, x1; setp.eq.u32 p0, tid, 2; @p0 mov.u64 x0, x2;
    ld.u32 r0, [x0];"""
    assert results(body, 4, shared=4, prelude=".const .u32 table[2] = {33, 44};") == [11, 22, 33, 11]


def test_indices_of_a_three_dimensional_clustered_grid():
    names = "ctaid.x", "ctaid.y", "ctaid.z", "cluster_ctarank", "clusterid.y", "tid.y"
    body = "mov.u32 r0, 0;" + "".join(f"mov.u32 r1, %{name}; mad.lo.u32 r0, r0, 10, r1;" for name in names)
    out = torch.zeros(49, dtype=torch.int32)
    body += "atom.global.add.u32 r1, [arg0+192], 1; mad.wide.u32 x0, r1, 4, arg0; st.global.u32 [x0], r0;"
    run(body, out, grid=(2, 4, 3), block=(1, 2), cluster=(2, 2, 1))
    expected = [
        f"{x}{y}{z}{x + y % 2 * 2}{y // 2}{t}" for x in range(2) for y in range(4) for z in range(3) for t in (0, 1)
    ]
    assert sorted(out[:48].tolist()) == sorted(map(int, expected))


def test_a_lock_serialises_threads_and_blocks():
    counter = torch.zeros(2, dtype=torch.int32)
    body = """TRY: atom.acquire.gpu.global.cas.b32 r1, [arg0], 0, 1; setp.ne.u32 p0, r1, 0; @p0 bra TRY;
    ld.global.u32 r2, [arg0+4]; add.u32 r2, r2, 1; st.global.u32 [arg0+4], r2; st.release.gpu.global.u32 [arg0], 0;"""
    run(body, counter, grid=3, block=40)
    assert counter.tolist() == [0, 120]


WAIT_FOR_ALL = """barrier.cluster.arrive; barrier.cluster.wait; red.release.gpu.global.add.u32 [arg0], 1;
POLL: ld.acquire.gpu.global.u32 r1, [arg0]; setp.lt.u32 p0, r1, 6; @p0 bra POLL;"""


def test_blocks_can_wait_for_each_other_only_if_they_fit_the_gpu():
    counter = torch.zeros(1, dtype=torch.int32)
    run(WAIT_FOR_ALL, counter, grid=6, block=1, shared=200_000, sm_count=6)
    assert counter.item() == 6
    with pytest.raises(Finding, match=r"(?s)deadlock.*polls address.*1 blocks have not started"):
        run(WAIT_FOR_ALL, counter.zero_(), grid=6, block=1, shared=200_000, sm_count=5)


def test_a_flag_in_shared_memory_orders_the_data_behind_it():
    body = """st.shared.u32 [smem], 0; bar.sync 0; setp.lt.u32 p0, tid, 32; @p0 bra POLL;
    st.shared.u32 [smem+4], 7; st.release.cta.shared.u32 [smem], 1;
    POLL: ld.acquire.cta.shared.u32 r1, [smem]; setp.eq.u32 p0, r1, 0; @p0 bra POLL; ld.shared.u32 r0, [smem+4];"""
    assert results(body, shared=8) == [7] * 64


def test_registers_can_only_grow_by_what_others_give_up():
    body = """setp.lt.u32 p0, tid, 128; @p0 setmaxnreg.dec.sync.aligned.u32 {};
    @!p0 setmaxnreg.inc.sync.aligned.u32 232; bar.sync 0; mov.u32 r0, 1;"""
    assert results(body.format(40), 384) == [1] * 384
    with pytest.raises(Finding, match="wants 232 registers a thread, but the others leave it 224"):
        results(body.format(48), 384)


def test_the_halves_of_a_warp_meet_at_different_warp_barriers():
    body = """setp.ge.u32 p0, tid, 16; @p0 bra WRITE; bar.warp.sync -1; ld.shared.u32 r0, [smem]; bra DONE;
    WRITE: mov.u32 r0, 4; st.shared.u32 [smem], r0; bar.warp.sync -1; DONE:"""
    assert results(body, 32, shared=4) == [4] * 32


def test_bytes_counted_by_hand_hold_a_phase_open():
    body = """mbarrier.init.shared.b64 [smem], 1; mbarrier.expect_tx.relaxed.cta.shared.b64 [smem], 48;
    mbarrier.arrive.shared.b64 x0, [smem]; mbarrier.test_wait.shared.b64 p0, [smem], x0;
    mbarrier.complete_tx.relaxed.cta.shared.b64 [smem], 48; mbarrier.test_wait.shared.b64 p1, [smem], x0;
    selp.b32 r0, 10, 0, p0; @p1 add.u32 r0, r0, 1;"""
    assert results(body, 1, shared=8) == [1]


def test_one_load_can_reach_several_tensors():
    first, second, out = torch.tensor([1.0]), torch.tensor([2.0]), torch.zeros(4)
    body = "setp.lt.u32 p0, tid, 3; selp.b64 x0, arg1, arg2, p0; ld.global.b32 r0, [x0];" + save("r0")
    run(body, out, first, second, block=4)
    assert out.tolist() == [1, 1, 1, 2]


def test_mbarrier_tests_and_tokens():
    body = """mbarrier.init.shared.b64 [smem], 2; mbarrier.arrive.shared.b64 x0, [smem];
    mbarrier.test_wait.shared.b64 p0, [smem], x0; mbarrier.arrive_drop.shared.b64 _, [smem];
    mbarrier.test_wait.shared.b64 p1, [smem], x0; mbarrier.arrive.shared.b64 _, [smem];"""
    assert results(body + wait("smem", 1) + "selp.b32 r0, 10, 0, p0; @p1 add.u32 r0, r0, 1;", 1, shared=8) == [1]


def printing(text, stores):
    declared = f""".extern .func (.param .b32 result) vprintf(.param .b64 a, .param .b64 b);
    .global .b8 text[{len(text) + 1}] = {{{", ".join(map(str, text.encode()))}}};"""
    body = f""".local .align 8 .b8 values[32]; {stores} cvta.local.u64 x0, values; cvta.global.u64 x1, text;
    {{ .param .b64 a; .param .b64 b; .param .b32 result; st.param.b64 [a], x1; st.param.b64 [b], x0;
    call.uni (result), vprintf, (a, b); }}"""
    return body, declared


def test_printf(capsys):
    stores = "st.local.u32 [values], tid; st.local.f64 [values+8], 1.5; st.local.s64 [values+16], -3;"
    body, declared = printing("%02x: %.2f %lld%%\n", stores)
    assert run(body, block=2, prelude=declared).output == capsys.readouterr().out == "00: 1.50 -3%\n01: 1.50 -3%\n"


def test_a_wait_with_a_deadline_times_out_and_traps():
    report, declared = printing("too late\n", "")
    body = f"""mbarrier.init.shared.b64 [smem], 1; mov.u64 x2, %globaltimer; add.u64 x2, x2, 2000000000;
    AGAIN: mbarrier.try_wait.parity.shared.b64 p0, [smem], 0; @p0 ret;
    mov.u64 x3, %globaltimer; setp.lt.u64 p0, x3, x2; @p0 bra AGAIN; {report} trap;"""
    with pytest.raises(Finding, match="too late") as caught:
        run(body, block=1, shared=8, prelude=declared)
    assert caught.value.kind is Kind.TRAP


def test_a_runaway_kernel_stops_at_the_budget():
    with pytest.raises(Finding, match="more than 5000 instructions") as caught:
        run("AGAIN: add.u32 r0, r0, 1; bra AGAIN;", budget=5000)
    assert caught.value.kind is Kind.BUDGET


@pytest.mark.parametrize(
    ("text", "named"), [("sad.u32 r0, r1, r2, r3;", "`sad.u32`"), ("prmt.b32.rc8 r0, r1, r2, r3;", r"\.rc8")]
)
def test_an_unknown_instruction_is_named(text, named):
    with pytest.raises(UnsupportedError, match=f"kernel example.*{named}"):
        run(text)


def test_the_seed_fixes_the_schedule():
    body = "barrier.cluster.arrive; barrier.cluster.wait; atom.global.add.u32 r0, [arg1], 1;" + save("r0")

    def order(seed):
        out = torch.zeros(4, dtype=torch.int32)
        run(body, out, torch.zeros(1, dtype=torch.int32), grid=4, block=1, cluster=4, seed=seed)
        return tuple(out.tolist())

    assert order(3) == order(3)
    assert len(set(map(order, range(8)))) > 2


ARGUMENTS = """.entry k(.param .align 8 .b8 s[16], .param .f32 f, .param .s16 n) .reqntid 1 {
.reg .b32 a, b; .reg .b64 p; ld.param.u64 p, [s]; ld.param.f32 a, [f]; ld.param.s16 b, [n];
st.global.v2.b32 [p], {a, b}; ld.param.b32 a, [s+12]; st.global.b32 [p+8], a; }"""


def test_structs_floats_and_narrow_integers_are_passed():
    out = torch.zeros(3, dtype=torch.int32)
    run_ptx(ARGUMENTS, 1, 1, [struct.pack("Qii", out.data_ptr(), 0, 9), 1.0, -2], memory=[out])
    assert out.tolist() == [0x3F800000, -2, 9]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"args": [1]}, TypeError, r"takes 3 arguments \(16 bytes, f32, s16\), not 1"),
        ({"args": [bytes(8), 1.0, 1]}, TypeError, "argument 0 is 8 bytes; its parameter takes 16 bytes"),
        ({"args": [bytes(16), 1.0, 1.5]}, TypeError, "argument 2 is a float"),
        ({"args": [bytes(16), 1.0, 70000]}, ValueError, "argument 2 is 70000"),
        ({"block": 2}, ValueError, r"block is \(2, 1, 1\).*compiled for \(1, 1, 1\)"),
        ({"grid": 0}, ValueError, "grid is 0"),
        ({"grid": 3, "cluster": 2}, ValueError, "must divide the grid"),
        ({"shared_bytes": 300_000}, ValueError, "shared_bytes is 300000"),
        ({"kernel": "other"}, ValueError, r"pass one of \['k'\]"),
        ({"memory": [torch.empty(1, device="meta")]}, ValueError, "takes CPU tensors"),
        ({"sm_count": 0}, ValueError, "sm_count is 0"),
    ],
)
def test_bad_launches_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        run_ptx(ARGUMENTS, **{"grid": 1, "block": 1, "args": [bytes(16), 1.0, 1], **change})


def test_a_simulation_records_its_launches_and_ends():
    with simulate("sm_80", sm_count=3) as simulation:
        assert simulator.get() is simulation
        simulation.run(kernel(""), 2, 32, [], 0, 1, [])
    assert simulator.get() is None
    assert [(each.kernel, each.grid) for each in simulation.launches] == [("example", (2, 1, 1))]
    with pytest.raises(ValueError, match="arch is 'hopper'"), simulate("hopper"):
        pass
