"""`ck.scaled_gemm`. Small integers and scales that are powers of two make every sum exact."""

import pytest
import torch
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm import menus
from cute_kernels.indexing import ceil_div
from cute_kernels.testing import (
    Guarded,
    Layout,
    activated_reference,
    assert_close,
    assert_equal,
    random_values,
    scaled_reference,
    small_integers,
)
from cute_kernels.testing import strategies as cks
from cute_kernels.testing.fixtures import fuzz
from tests.gemm.support import BF16, E4M3, E5M2, FP32, INT8, UINT8, epilogue_paths, filled, launches, plain, views

pytestmark = pytest.mark.backends("sm_90a", "sm_100a", "sm_89", sm_count=2)


def scale_shapes(kind, m, n, k):
    blocks = ceil_div(k, 128)
    return {
        "tensor": ((), (1,)),
        "row": ((m, 1), (1, n)),
        "block": ((m, blocks), (blocks, ceil_div(n, 128))),
        "mixed": ((ceil_div(m, 128), 1), (blocks, n)),
    }[kind]


def powers(layout, device, seed):
    values = 2 ** small_integers(layout.shape, FP32, device=device, seed=seed, limit=2)
    return Guarded(layout, FP32, device=device, values=values).tensor


def check(device, product, scale_layouts, types=(E4M3, E4M3), **options):
    a, b = filled(product.a, types[0], device, 1).tensor, filled(product.b, types[1], device, 2).tensor
    scales = [powers(layout, device, seed) for seed, layout in enumerate(scale_layouts)]
    out, bias = Guarded(product.out, BF16, device=device), small_integers(b.shape[1:], BF16, device=device)
    assert ck.scaled_gemm(a, b, *scales, bias=bias, out=out.tensor, **options) is out.tensor
    assert_equal(out.tensor, scaled_reference(a, b, *scales).plus(bias))
    out.check()


def check_dense(device, kind, m, n, k, **options):
    check(device, plain(m, n, k, pitch=16), map(Layout.dense, scale_shapes(kind, m, n, k)), **options)


@pytest.mark.parametrize(
    ("kind", "types"),
    [("tensor", (E5M2, E4M3)), ("row", (INT8, UINT8)), ("block", (E4M3, E4M3)), ("mixed", (INT8, INT8))],
    ids=["tensor", "row", "block", "mixed"],
)
@fuzz(simulated=2, gpu=100, data=st.data())
def test_any_shape_and_layout(backend, kind, types, data):
    largest, depth = (200, 400) if backend.simulated else (700, 1100)
    m, n, k = (data.draw(cks.sizes(minimum=2, maximum=top)) for top in (largest, largest, depth))
    product = plain(m, n, k, data.draw(st.sampled_from(["nt", "nt", "tn"])), pitch=data.draw(st.sampled_from([16, 1])))
    check(backend.device, product, [data.draw(views(shape)) for shape in scale_shapes(kind, m, n, k)], types)


@pytest.mark.parametrize("kind", ["row", "block"])
@pytest.mark.parametrize(("k", "parts"), [(128, 1), (400, 1), (656, 2)])
@pytest.mark.backends("sm_90a", sm_count=2)
def test_a_large_tile_is_stored_during_the_next(backend, kind, k, parts):
    """With one step, with an odd and an even number more, and before a tile that is split."""
    m, n = (520, 264) if backend.simulated else (5000, 2056)
    check_dense(backend.device, kind, m, n, k, config=ck.GemmConfig(ck.Tiling(256, 128), global_split=parts))


@pytest.mark.parametrize(
    "tiling", [ck.Tiling(128, 192), ck.Tiling(256, 24, 128, swap=True), ck.Tiling(64, 40)], ids=str
)
@pytest.mark.backends("sm_90a", sm_count=4)
@fuzz(simulated=2, gpu=50, data=st.data())
def test_any_launch_with_block_scales(backend, tiling, data):
    largest, depth = (400, 700) if backend.simulated else (3000, 1500)
    m, n, k = (data.draw(cks.sizes(minimum=130, maximum=top)) for top in (largest, largest, depth))
    check_dense(backend.device, "block", m, n, k, config=data.draw(launches(tiling)))


@pytest.mark.parametrize("tiling", menus.PROMOTED, ids=str)
@pytest.mark.parametrize("kind", ["row", "block"])
@pytest.mark.backends("sm_90a", simulated=False)
def test_each_tiling_is_exact(backend, kind, tiling):
    check_dense(backend.device, kind, 19 * 128 + 40, 17 * 128 + 8, 1000, config=ck.GemmConfig(tiling, (2, 1)))


@pytest.mark.parametrize("kind", ["row", "block"])
@pytest.mark.backends("sm_90a", sm_count=2)
def test_every_way_to_the_output(backend, kind):
    for k, config in epilogue_paths(backend):
        check_dense(backend.device, kind, 130, 136, 2 * k, config=config)


@pytest.mark.backends("sm_89", sm_count=2)
def test_block_scales_with_mma_sync(backend):
    config = ck.GemmConfig(ck.Tiling(128, 128, 32, "multistage"), global_split=2)
    check_dense(backend.device, "block", 130, 264, 400, config=config)


@pytest.mark.backends("sm_100a", sm_count=2)
def test_block_scales_with_tensor_memory(backend):
    config = ck.GemmConfig(ck.Tiling(128, 96, 128, "tmem"), (2, 1), stages=2)
    check_dense(backend.device, "block", 130, 264, 700, config=config)
    with pytest.raises(ValueError, match="cannot take block scales"):
        check_dense(
            backend.device, "block", 130, 264, 700, config=ck.GemmConfig(ck.Tiling(128, 64, 64, "tmem_pair"), (2, 1))
        )


@pytest.mark.parametrize("shape", [(0, 8, 16), (8, 0, 300), (1, 1, 1), (1, 300, 128)], ids=str)
@pytest.mark.backends("sm_90a")
def test_empty_and_tiny(backend, shape):
    check_dense(backend.device, "block", *shape)


def randoms(kind, m, n, k, device):
    a, b = random_values((m, k), E4M3, device=device, seed=1), random_values((n, k), E4M3, device=device, seed=2).T
    return a, b, *(random_values(shape, FP32, device=device, seed=3) / 4 for shape in scale_shapes(kind, m, n, k))


@pytest.mark.parametrize("blocks", [3, 5])
@pytest.mark.backends("sm_90a")
def test_the_layout_of_block_scales_changes_no_bit(backend, blocks):
    a, b, *scales = randoms("block", 130, 136, 128 * blocks, backend.device)
    result = ck.scaled_gemm(a, b, *scales, out_dtype=FP32)
    assert_close(result, scaled_reference(a, b, *scales))
    assert_equal(ck.scaled_gemm(a, b, *(scale.T.contiguous().T for scale in scales), out_dtype=FP32), result)


@pytest.mark.backends("sm_90a")
def test_fast_sums_are_only_on_request(backend):
    a, b, *scales = randoms("row", 16, 16, 2048, backend.device)
    a, b = (x.float().abs().to(E4M3) for x in (a, b))
    options = {"out_dtype": FP32, "config": ck.GemmConfig(ck.Tiling(64, 16))}
    exact = scaled_reference(a, b, *scales)
    accurate, fast = (ck.scaled_gemm(a, b, *scales, fast_sums=fast, **options) for fast in (False, True))
    assert_close(accurate, exact)
    assert_close(fast, scaled_reference(a, b, *scales, fp8_run=2048))
    assert backend.simulated or (fast - exact.value).norm() > 4 * (accurate - exact.value).norm()


@pytest.mark.parametrize("activation", ["gelu", "swiglu"])
@pytest.mark.backends("sm_90a")
def test_activations(backend, activation):
    inputs = randoms("row", 40, 48, 64, backend.device)
    assert_close(
        ck.scaled_gemm(*inputs, activation=activation), activated_reference(scaled_reference(*inputs), activation)
    )


@pytest.mark.backends("sm_90a")
def test_torch_compile_and_opcheck(backend):
    a, b, *scales = randoms("block", 40, 136, 256, backend.device)
    arguments = (a.view(INT8), b.view(INT8), *scales, None, None, None)
    torch.library.opcheck(torch.ops.cute_kernels.scaled_gemm, (*arguments, None, False, None))
    out = a.new_zeros((40, 136), dtype=BF16)
    torch.library.opcheck(torch.ops.cute_kernels.scaled_gemm_into, (*arguments, out, None, False, None))
    compiled = torch.compile(ck.scaled_gemm, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (40, 33):
        inputs = (a[:rows], b, scales[0][:rows], scales[1])
        assert_equal(compiled(*inputs), ck.scaled_gemm(*inputs))


@pytest.mark.backends("sm_90a")
def test_bad_arguments_are_refused(backend):
    a, b, scale_a, scale_b = randoms("row", 130, 16, 300, backend.device)
    out, weight = torch.zeros(130, 16, device=backend.device), torch.nn.Parameter(a, requires_grad=False)
    for arguments, options, error, message in [
        ((a.float(), b.float(), scale_a, scale_b), {}, TypeError, r"a has dtype torch\.float32"),
        ((a, b, 0.5, scale_b), {}, TypeError, "scale_a is a float"),
        (([1], b, scale_a, scale_b), {}, TypeError, "a is a list"),
        ((weight, b, 0.5, scale_b), {}, TypeError, "scale_a is a float"),
        ((weight, b, scale_a, scale_b), {"config": "wide"}, TypeError, "config is 'wide'"),
        ((a, b, scale_a.clone().requires_grad_(), 0.5), {}, TypeError, "scale_b is a float"),
        ((a, b, scale_a, scale_b), {"out": out.clone().requires_grad_()}, RuntimeError, "out requires.*scaled_gemm"),
        ((a, b, scale_a, scale_b.half()), {}, TypeError, r"scale_b has dtype torch\.float16"),
        ((a, b, scale_a[:, 0], scale_b), {}, ValueError, r"scale_a has shape \(130,\).*1 or 2 or 130 by 1 or 3$"),
        ((a[None], b, scale_a, scale_b), {}, ValueError, r"a has shape \(1, 130, 300\)"),
        ((a, b, out[:, :1], scale_b), {"out": out}, ValueError, "scale_a lies within the memory of out"),
        ((a, b, scale_a.clone().requires_grad_(), scale_b), {}, RuntimeError, "scale_a requires a gradient"),
    ]:
        with pytest.raises(error, match=message):
            ck.scaled_gemm(*arguments, **options)
