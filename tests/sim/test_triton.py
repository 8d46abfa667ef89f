"""PTX from another compiler: Triton's layouts and descriptors share no misreading with the simulator."""

import re

import pytest
import torch

from cute_kernels.sim import Finding, Kind, run_ptx
from primitives.tensor_map import tiled

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
GPUTarget = pytest.importorskip("triton.backends.compiler").GPUTarget

TYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "i8": torch.int8,
    "i32": torch.int32,
}
NAMES = {dtype: name for name, dtype in TYPES.items()}
MULTIPLY = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")


def type_of(argument):
    if isinstance(argument, torch.Tensor):
        return "*" + NAMES[argument.dtype]
    return f"tensordesc<{NAMES[argument.source.dtype]}{list(argument.box[::-1])}>"


def compiled(kernel, arch, args, warps=4, **constants):
    signature = dict(zip(kernel.arg_names, [*map(type_of, args), *["constexpr"] * len(constants)], strict=True))
    aligned = {(i,): [["tt.divisibility", 16]] for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options={"num_warps": warps})


def run(binary, grid, args, ptx=None):
    """Triton passes a descriptor's shape and strides after it, and two scratch pointers last."""
    flat = []
    for arg in args:
        flat += [arg] if isinstance(arg, torch.Tensor) else [arg, *arg.source.shape, *arg.source.stride()]
    threads = int(re.search(r"\.reqntid (\d+)", binary.asm["ptx"])[1])
    run_ptx(ptx or binary.asm["ptx"], grid, threads, [*flat, 0, 0], binary.metadata.shared)


def integers(*shape, dtype, seed=0):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


@triton.jit
def matmul(a, b, c, strides: tl.constexpr, depth: tl.constexpr, tile: tl.constexpr):
    m = tl.program_id(0) * tile[0] + tl.arange(0, tile[0])
    n, k = tl.arange(0, tile[1]), tl.arange(0, tile[2])
    total = tl.zeros((tile[0], tile[1]), c.dtype.element_ty)
    for start in range(0, depth, tile[2]):
        left = tl.load(a + m[:, None] * strides[0] + (start + k)[None, :] * strides[1])
        right = tl.load(b + (start + k)[:, None] * strides[2] + n[None, :] * strides[3])
        total = tl.dot(left, right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m[:, None] * tile[1] + n[None, :], total)


def matmul_case(arch, inputs, output, majors, tile, warps=4):
    m, n, k = 2 * tile[0], tile[1], 4 * tile[2]
    a = integers(m, k, dtype=TYPES[inputs]) if majors[0] == "k" else integers(k, m, dtype=TYPES[inputs]).T
    b = (
        integers(n, k, dtype=TYPES[inputs], seed=1).T
        if majors[1] == "k"
        else integers(k, n, dtype=TYPES[inputs], seed=1)
    )
    args = [a, b, torch.full((m, n), 99, dtype=TYPES[output])]
    return compiled(matmul, arch, args, warps, strides=(*a.stride(), *b.stride()), depth=k, tile=tile), args


@pytest.mark.parametrize("arch", MULTIPLY)
@pytest.mark.parametrize(
    ("inputs", "output", "majors", "tile", "warps"),
    [
        ("bf16", "fp32", "kk", (128, 128, 64), 8),
        ("bf16", "fp32", "mn", (128, 128, 32), 4),
        ("fp16", "fp32", "kn", (64, 32, 32), 4),
        ("fp16", "fp16", "mk", (64, 64, 16), 4),
        ("fp16", "fp32", "kn", (128, 16, 128), 4),
        ("fp32", "fp32", "kk", (128, 64, 32), 4),
        ("fp32", "fp32", "mn", (64, 32, 16), 4),
        ("fp8e5", "fp32", "kk", (128, 64, 128), 4),
        ("fp8e4nv", "fp32", "mn", (128, 64, 64), 4),
        ("i8", "i32", "kk", (128, 32, 64), 4),
        ("i8", "i32", "mn", (64, 128, 32), 4),
    ],
)
def test_dot(arch, inputs, output, majors, tile, warps):
    target = 89 if arch == 80 and "fp8" in inputs else arch
    binary, (a, b, c) = matmul_case(target, inputs, output, majors, tile, warps)
    assert MULTIPLY[arch] in binary.asm["ptx"]
    run(binary, 2, [a, b, c])
    assert torch.equal(c.double(), a.double() @ b.double())


@triton.jit
def matmul_with_tma(a, b, c, depth: tl.constexpr, step: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr):
    m, n = tl.program_id(0) * rows, tl.program_id(1) * columns
    total = tl.zeros((rows, columns), tl.float32)
    for k in range(0, depth, step):
        total = tl.dot(a.load([m, k]), b.load([k, n]), total)
    c.store([m, n], total.to(tl.float16))


def tma_case(arch, side):
    a, b = integers(200, 152, dtype=torch.float16), integers(152, 72, dtype=torch.float16)
    c = torch.full((200, 72), 99, dtype=torch.float16)
    maps = [tiled(t, (side, rows), swizzle=2 * side) for t, rows in ((a, 128), (b, side), (c, 128))]
    binary = compiled(matmul_with_tma, arch, maps, depth=152, step=side, rows=128, columns=side)
    return binary, (2, -(-72 // side)), maps


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("side", [16, 32, 64])
def test_dot_through_swizzled_tma_with_ragged_edges(arch, side):
    binary, grid, maps = tma_case(arch, side)
    assert "cp.async.bulk.tensor" in binary.asm["ptx"]
    run(binary, grid, maps)
    a, b, c = (each.source.double() for each in maps)
    assert torch.equal(c, a @ b)


@triton.jit
def attention(q, k, v, out):
    rows, columns = tl.arange(0, 128)[:, None], tl.arange(0, 64)[None, :]
    keys = tl.arange(0, 64)[:, None]
    scores = tl.dot(tl.load(q + rows * 64 + columns), tl.load(k + keys * 64 + columns).T)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    mixed = tl.dot(weights.to(tl.float16), tl.load(v + keys * 64 + columns))
    tl.store(out + rows * 64 + columns, mixed / tl.sum(weights, 1)[:, None])


@pytest.mark.parametrize(
    ("arch", "form"), [(80, "mma.sync"), (90, r"wgmma.mma.*}, *{"), (100, r"tcgen05.mma.*\], *\[")]
)
def test_second_product_takes_a_from_registers_or_tensor_memory(arch, form):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(rows, 64, generator=generator).half() for rows in (128, 64, 64))
    out = torch.full((128, 64), torch.nan)
    binary = compiled(attention, arch, [q, k, v, out])
    assert re.search(form, binary.asm["ptx"])
    run(binary, 1, [q, k, v, out])
    weights = torch.softmax(q.double() @ k.double().T, 1)
    # Each weight is rounded to f16 once.
    assert ((out - weights @ v.double()).abs() <= 2**-10 * (weights @ v.double().abs())).all()


@triton.jit
def gather(table, index, out):
    rows = tl.arange(0, 32)
    tl.store(out + rows[:, None] * 64 + tl.arange(0, 64)[None, :], table.gather(tl.load(index + rows), 8))


def test_gather4():
    table = torch.arange(20 * 80).reshape(20, 80).half()
    index, out = torch.arange(32, dtype=torch.int32) * 7 % 23, torch.full((32, 64), torch.nan).half()
    args = [tiled(table, (64, 1), swizzle=128), index, out]
    binary = compiled(gather, 100, args)
    assert "gather4" in binary.asm["ptx"]
    run(binary, 1, args)
    assert torch.equal(out, torch.cat([table, torch.zeros(3, 80)])[index, 8:72])


@triton.jit
def statistics(x, out, total):
    columns = tl.arange(0, 512)
    row = tl.load(x + tl.program_id(0) * 500 + columns, columns < 500, other=0.0)
    results = out + tl.program_id(0) * 2048 + columns
    tl.store(results, tl.cumsum(row, 0))
    tl.store(results + 512, tl.sort(row))
    tl.store(results + 1024, tl.log(1 + tl.abs(row)) + tl.sin(row))
    tl.store(results + 1536, tl.erf(row / 4) + tl.sqrt_rn(row * row + 1))
    tl.atomic_add(total + columns % 4, row)


def test_scans_sorts_atomics_and_library_functions():
    x, out, total = integers(40, 500, dtype=torch.float32), torch.full((40, 4, 512), torch.nan), torch.zeros(4)
    run(compiled(statistics, 90, [x, out, total]), 40, [x, out, total])
    x = torch.nn.functional.pad(x, (0, 12))
    assert torch.equal(out[:, 0], x.cumsum(1))
    assert torch.equal(out[:, 1], x.sort(1).values)
    torch.testing.assert_close(out[:, 2], x.abs().log1p() + x.sin())
    torch.testing.assert_close(out[:, 3], (x / 4).erf() + (x * x + 1).sqrt())
    assert torch.equal(total, x.reshape(-1, 4).sum(0))


@pytest.mark.parametrize(
    ("arch", "removed", "kind"),
    [
        (80, "cp.async.wait_group", Kind.EARLY_READ),
        (80, "bar.sync", Kind.EARLY_READ),
        (90, "wgmma.wait_group", Kind.OVERWRITE),
        (100, "fence.proxy.async", Kind.MISSING_FENCE),
        (100, "tcgen05.commit", Kind.DEADLOCK),
        (100, "tcgen05.wait::st", Kind.OVERWRITE),
        (100, "tcgen05.dealloc", Kind.TENSOR_MEMORY),
    ],
)
def test_removing_one_kind_of_instruction_is_found(arch, removed, kind):
    binary, args = matmul_case(arch, "bf16", "fp32", "kn", (128, 32, 32))
    run(binary, 2, args)
    broken = re.sub(rf"(@%p\d+ )?{removed}[^;]*;", "", binary.asm["ptx"])
    with pytest.raises(Finding, match=r"test_triton.py:\d+") as caught:
        run(binary, 2, args, broken)
    assert caught.value.kind is kind
