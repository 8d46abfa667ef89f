"""The division of the work, on more requests than whole kernels could be simulated with."""

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass import Int32

import cute_kernels as ck
from cute_kernels.indexing import ceil_div
from cute_kernels.mla.partition import Partition
from cute_kernels.mla.problem import BLOCK, Problem
from cute_kernels.runtime.arguments import Address
from primitives import View

SMS = 12


class Table:
    """Gives the partition a real tensor for its table of splits."""

    def __init__(self, device):
        self.entries = torch.full((SMS, 4), -1, dtype=torch.int32, device=device)

    def array(self, dtype, length):
        return View.of(self.entries)


@cute.kernel
def record(partition, owners, slots):
    """For each request and block of keys: the thread block that takes it, and the slot of its piece."""
    walk = partition.begin()
    while partition.continues(walk):
        piece, walk = partition.take(walk)
        for block in cutlass.range(piece.first + cute.arch.thread_idx()[0], piece.first + piece.blocks, 32):
            cute.arch.atomic_add(owners + (piece.tile.batch * slots.shape[1] + block), cute.arch.block_idx()[0] + 1)
            slots[piece.tile.batch, block] = piece.slot


def divide(lengths, device):
    lengths, table = torch.tensor(lengths, dtype=torch.int32, device=device), Table(device)
    most = max(ceil_div(int(lengths.max()), BLOCK), 2)
    q, cache, pages = (
        View(0, Int32, shape, ()) for shape in [(len(lengths), 1, 1, 16, 576), (1, BLOCK), (len(lengths), 1, most)]
    )
    problem = Problem(q, cache, 1, pages, False, View.of(lengths), False, 1.0, None, q, q, None)
    partition = Partition.of(problem, SMS, table)
    owners, slots = torch.zeros(2, len(lengths), most, dtype=torch.int32, device=device)
    ck.Launch(record, partition, Address(View.of(owners), 4), slots, grid=partition.grid, block=32).run()
    return owners.cpu() - 1, slots.cpu(), table.entries[: partition.entries, :3].tolist()


LENGTHS = {
    "one": [5000],
    "alike": [3000, 2900, 3100],
    "ragged": [9000, 0, 1, 700, 64],
    "many": [i * 37 % 900 for i in range(70)],
    "a giant among many": [1] * 1040 + [200_000] + [0] * 9,
}


@pytest.mark.backends("sm_90a")
@pytest.mark.parametrize("name", LENGTHS)
def test_each_block_is_taken_once_and_the_shares_are_even(backend, name):
    blocks = [max(ceil_div(length, BLOCK), 1) for length in LENGTHS[name]]
    owners, slots, entries = divide(LENGTHS[name], backend.device)
    places, splits = torch.zeros(SMS, dtype=torch.int64), []
    for request, count in enumerate(blocks):
        assert (owners[request, count:] == -1).all()
        parts, sizes = owners[request, :count].unique_consecutive(return_counts=True)
        first = int(parts[0])
        assert first >= 0
        assert parts.tolist() == list(range(first, first + len(parts)))
        places[parts] += sizes + 1
        expected = [2 * first + 1, *(2 * parts[1:]).tolist()] if len(parts) > 1 else [-1]
        assert slots[request, :count].unique_consecutive().tolist() == expected
        splits += [[request, first, len(parts)]] * (len(parts) > 1)
    assert [entry for entry in entries if entry[2] > 1] == splits
    assert min(entry[2] for entry in entries) >= 0
    assert places.max() <= ceil_div(sum(blocks) + len(blocks), SMS) + 2
