"""What the tests of primitives share: small kernel parts, and layouts written from the PTX ISA's definitions."""

import re
from dataclasses import dataclass

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Int32

import cute_kernels as ck
from cute_kernels.testing import random_values, small_integers
from primitives import debug, mbarrier, smem, threads, tma
from primitives._define import SM90
from primitives.view import element_type

SHARED_BYTES = 96 * 1024
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def run(kernel, *args, block=128, cluster=None, grid=None):
    ck.Launch(kernel, *args, grid=grid or cluster or 1, block=block, cluster=cluster, shared_bytes=SHARED_BYTES).run()


@cute.kernel
def call(body: cutlass.Constexpr, args):
    body(*args)


def ptx_of(body, *args, arch="sm_90a"):
    """The PTX of a kernel that only calls `body(*args)`."""
    return ck.Launch(call, body, args, grid=1, block=128, shared_bytes=SHARED_BYTES).ptx(arch)


def opcodes(ptx):
    return re.findall(r"^\s*(?:@!?%?\w+\s+)?([a-z][\w.:]*)[^;\n]*;", ptx, re.MULTILINE)


def thread():
    return cute.arch.thread_idx()[0]


def barrier(index=0):
    """Barriers take the first 1024 bytes of shared memory, and `data` follows."""
    return mbarrier.at(smem.dynamic()) + index


def data(offset=0):
    return smem.dynamic(1024 + offset)


def typed(memory, dtype, count):
    return smem.tensor(memory, dtype, count, 1)


def piece(tensor, index, count):
    """The `index`-th run of `count` elements of a dense tensor, with the alignment that follows."""
    start = cute.assume(Int32(index) * count, divby=count) if not isinstance(index, int) else index * count
    return cute.make_tensor(tensor.iterator + start, count)


def fetch(tensor, index, count):
    fragment = cute.make_rmem_tensor(count, tensor.element_type)
    cute.autovec_copy(piece(tensor, index, count), fragment)
    return fragment


def put(tensor, index, fragment):
    cute.autovec_copy(fragment, piece(tensor, index, cute.size(fragment)))


def wait(at, parity=0, **options):
    """A wait that cannot hang the GPU, even if the primitive under test credits the wrong bytes."""
    with debug.checks(timeout=5):
        mbarrier.wait(at, parity, **options)


@cute.jit
def set_up_barriers(count: cutlass.Constexpr, arrivals=1):
    if thread() == 0:
        for i in cutlass.range_constexpr(count):
            mbarrier.init(barrier(i), arrivals)
        if cutlass.const_expr(SM90.include_current()):
            mbarrier.fence_init()
    threads.sync()


@cute.jit
def move(destination, source, nbytes):
    """The block copies a multiple of 16 bytes with ordinary loads and stores."""
    ends = [cute.make_tensor(cute.recast_ptr(end, dtype=Int32), 4) for end in (destination, source)]
    for i in range(thread(), nbytes >> 4, cute.arch.block_dim()[0]):
        put(ends[0], i, fetch(ends[1], i, 4))


def upload(image, offset=0):
    """The block copies a tensor of bytes to `data(offset)`, for itself, TMA and the tensor cores."""
    move(data(offset), image.iterator, image.shape[0])
    if SM90.include_current():
        tma.store_fence()
    threads.sync()


def download(out, offset=0):
    """Each block copies `data(offset)` to its row of a matrix of bytes."""
    move(out[cute.arch.block_idx()[0], None].iterator, data(offset), out.shape[1])


def as_bytes(tensor):
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def swizzled(tensor, swizzle):
    """The bytes of `tensor` as shared memory holds them: address bits from 7 up flip those from 4 up."""
    flat = as_bytes(tensor)
    address = torch.arange(len(flat), device=flat.device)
    return flat[address ^ (address >> 7 & max(swizzle // 16 - 1, 0)) << 4]


@dataclass(frozen=True)
class Tile:
    """A tensor-core operand in shared memory, as panels that are one swizzle wide along the contiguous dimension."""

    dtype: torch.dtype
    rows: int
    depth: int
    swizzle: int = 128
    k_major: bool = True

    @property
    def span(self):
        return max(self.swizzle, 16) // self.dtype.itemsize

    def values(self, seed):
        """Integer types get their whole range, so that a wrong sign shows."""
        fill = small_integers if self.dtype.is_floating_point else random_values
        return fill((self.rows, self.depth), self.dtype, seed=seed)

    def image(self, values):
        stored = (values if self.k_major else values.T).view(INTEGERS[self.dtype.itemsize])
        return swizzled(stored.unflatten(1, (-1, self.span)).transpose(0, 1), self.swizzle)

    def at(self, memory):
        along, across = (self.depth, self.rows) if self.k_major else (self.rows, self.depth)
        modes = [(across, self.span), ((self.span, along // self.span), (1, across * self.span))]
        shape, strides = zip(*(modes if self.k_major else modes[::-1]), strict=True)
        return smem.tensor(memory, element_type(self.dtype), shape, strides, self.swizzle)


def signs(*operands):
    return tuple(operand.dtype.is_signed for operand in operands)


def _per_thread(matrix, warps, rows, run):
    """Each warp takes `rows` rows in groups of 8, and lane t the t % 4-th `run` of each 4 runs in row t / 4.

    The result's dimensions are: thread, row block, group of 4 runs, group of 8 rows, element of the run.
    """
    grid = matrix.reshape(-1, warps, rows // 8, 8, matrix.shape[1] // (4 * run), 4, run)
    return grid.permute(1, 3, 5, 0, 4, 2, 6).flatten(0, 2)


def accumulator_fragments(matrix, warps=4):
    """Each thread's accumulator elements of an (M, N) matrix, block of 16 `warps` rows by block."""
    return _per_thread(matrix, warps, 16, 2).flatten(1)


def warp_accumulator_fragments(matrix):
    """The same for `mma.sync`, whose 16×8 blocks run down the rows first."""
    return _per_thread(matrix, 1, 16, 2).transpose(1, 2).flatten(1)


def operand_fragments(matrix, warps, rows):
    """Each thread's elements of an (M or N, K) operand, in blocks of 32 bytes of K that run down the rows first."""
    bits = matrix.view(INTEGERS[matrix.element_size()])
    grid = _per_thread(bits, warps, rows, 4 // matrix.element_size()).unflatten(2, (-1, 2))
    return grid.transpose(1, 2).flatten(1).contiguous().view(matrix.dtype)
