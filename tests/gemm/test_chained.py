"""`ck.chained_gemm` on every architecture."""

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm.activation import FUNCTIONS
from cute_kernels.testing import Layout, assert_close, assert_equal, chained_reference, random_values, small_integers
from cute_kernels.testing import strategies as cks
from cute_kernels.testing.fixtures import fuzz
from tests.gemm.support import ARCHS, BF16, FP16, filled, needs_gpu, views

pytestmark = pytest.mark.backends(*ARCHS, sm_count=2)


def exact(a, b, c, activation):
    """With small integers, only the two roundings differ from float64."""
    hidden = a.double() @ b.double()
    return (hidden.relu() if activation else hidden).to(a.dtype).double() @ c.double()


def check(layouts, device, activation="relu", dtype=BF16):
    guarded = [filled(layout, dtype, device, seed) for seed, layout in enumerate(layouts)]
    tensors = [each.tensor for each in guarded]
    result = ck.chained_gemm(*tensors, activation)
    assert (result.dtype, result.is_contiguous()) == (dtype, True)
    assert_equal(result, exact(*tensors, activation))
    for each in guarded:
        each.check()


def dense(m, k, width, n):
    return [Layout.dense(shape) for shape in [(m, k), (k, width), (width, n)]]


def tensors(m, k, width, n, device, fill=small_integers, dtype=BF16):
    return [fill(layout.shape, dtype, device=device, seed=i) for i, layout in enumerate(dense(m, k, width, n))]


@pytest.mark.parametrize(("majors", "dtype", "activation"), [("nnn", BF16, "relu"), ("ttt", FP16, None)], ids=str)
@fuzz(simulated=6, gpu=50, data=st.data())
def test_any_shape_and_layout(backend, majors, dtype, activation, data):
    m, k, width, n = (data.draw(cks.sizes(maximum=top)) for top in (300 if backend.simulated else 9000, 400, 256, 300))
    rows = data.draw(st.sampled_from([(m,), (m,), (), (2, m // 2)]))
    shapes = [(*rows, k), (k, width), (width, n)]
    layouts = [data.draw(views(shape, major)) for shape, major in zip(shapes, majors, strict=True)]
    check(layouts, backend.device, activation, dtype)


@pytest.mark.parametrize(
    "sizes", [(128, 256, 128), (456, 200, 328), (24, 8, 8), (64, 64, 1088), (200, 129, 77)], ids=str
)
def test_blocks_take_several_tiles(backend, sizes):
    """With weights that stay in shared memory, and with weights that do not."""
    check(dense(600 if backend.simulated else 70000, *sizes), backend.device)


def test_batch_dimensions_that_do_not_merge(backend):
    check([Layout.dense((2, 3, 9, 24), (1, 2, 0, 3)), *dense(1, 24, 8, 16)[1:]], backend.device)


@pytest.mark.parametrize("sizes", [(0, 8, 8, 8), (5, 0, 8, 8), (5, 8, 0, 8), (5, 8, 8, 0), (1, 1, 1, 1)], ids=str)
def test_empty_work(backend, sizes):
    check(dense(*sizes), backend.device)


@pytest.mark.parametrize("activation", [None, *FUNCTIONS])
def test_each_activation(backend, activation):
    """Identities on both sides leave the function itself, which must be right to one rounding."""
    x = torch.cat([torch.linspace(-9, 9, 64 * 63), torch.linspace(-6e4, 6e4, 64)]).view(64, 64).to(backend.device, FP16)
    identity = torch.eye(64, dtype=FP16, device=backend.device)
    assert_close(
        ck.chained_gemm(x, identity, identity, activation), chained_reference(x, identity, identity, activation)
    )
    a, b, c = tensors(100, 40, 56, 24, backend.device, random_values, FP16)
    assert_close(ck.chained_gemm(a, b, c, activation), chained_reference(a, b, c, activation))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_any_order_of_warps(arch, seed):
    with ck.simulate(arch, sm_count=1, seed=seed):
        check(dense(300, *[(72, 256, 136), (328, 256, 136)][seed % 2]), "cpu")


def test_nan_and_infinity_stay_in_their_rows(backend):
    """ReLU turns a row of -inf into zeros, whatever the padding of the hidden width makes of it."""
    a, b, c = tensors(70, 24, 8, 16, backend.device)
    a[3, 5], a[9, 0], b[0] = torch.nan, -torch.inf, 1
    assert_equal(ck.chained_gemm(a, b, c, "relu"), exact(a, b, c, "relu"))


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90a", "wgmma.mma_async"), ("sm_100a", "tcgen05.st")])
def test_one_kernel_does_both_products(arch, instruction):
    with ck.simulate(arch) as simulation:
        ck.chained_gemm(*tensors(70, 24, 8, 16, "cpu"), "relu")
    (launch,) = simulation.launches
    assert instruction in launch.ptx


@pytest.mark.backends("sm_90a")
def test_under_torch_compile(backend):
    torch.compiler.reset()
    layer = torch.compile(ck.chained_gemm, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (24, 70):
        inputs = tensors(m, 40, 56, 16, backend.device)
        assert_equal(layer(*inputs, "relu"), exact(*inputs, "relu"))
    torch.library.opcheck(torch.ops.cute_kernels.chained_gemm, (*inputs, "relu"))


@pytest.mark.parametrize("k", [pytest.param(k, marks=needs_gpu) for k in (64, 512)])
def test_a_graph_of_dependent_launches(k):
    """Each call permutes the columns of the one before."""
    x = small_integers((40000, k), BF16, device="cuda") * (torch.arange(k, device="cuda") < 64)
    identity, graph = torch.eye(64, k, dtype=BF16, device="cuda"), torch.cuda.CUDAGraph()
    shift = identity.roll(1, 0)
    with torch.cuda.graph(graph):
        y = x
        for _ in range(100):
            y = ck.chained_gemm(y, identity.T, shift)
    graph.replay()
    assert_equal(y[:, :64], x[:, :64].roll(-100, 1))


def zeros(*shape, dtype=BF16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": None}, TypeError, "a is a NoneType; pass a torch.Tensor"),
        ({"a": zeros(4, 8, dtype=torch.float32)}, TypeError, "convert it to torch.bfloat16 or torch.float16"),
        ({"c": zeros(6, 5, dtype=FP16)}, TypeError, "c has dtype torch.float16"),
        ({"b": zeros(2, 8, 6)}, ValueError, r"b has shape \(2, 8, 6\); pass one matrix"),
        ({"b": zeros(7, 6)}, ValueError, r"a has shape \(4, 8\) and b \(7, 6\)"),
        ({"c": zeros(7, 5)}, ValueError, r"c has shape \(7, 5\); give it 6 rows"),
        ({"b": zeros(8, 257), "c": zeros(257, 5)}, ValueError, "b has 257 columns and the limit is 256"),
        ({"activation": "swiglu"}, ValueError, "activation is 'swiglu'; pass None, a function, or one of"),
        ({"activation": ["relu"]}, ValueError, r"activation is \['relu'\]"),
        ({"c": zeros(6, 5, device="meta")}, ValueError, "c is on meta but a is on cpu"),
        ({"c": zeros(6, 5, requires_grad=True)}, RuntimeError, "c requires a gradient"),
    ],
)
def test_bad_arguments_are_refused_before_launch(changes, error, message):
    with ck.simulate("sm_90a") as simulation, pytest.raises(error, match=message):
        ck.chained_gemm(**{"a": zeros(4, 8), "b": zeros(8, 6), "c": zeros(6, 5), **changes})
    assert not simulation.launches
