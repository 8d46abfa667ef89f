"""Resolves the addresses of a strand's threads to bytes, checking bounds, alignment and hazards on the way."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..decoder import Decoder, Gate, Pointer
from ..errors import Fault, Kind
from ..machine import OFFSET_MASK, RANK_SHIFT, SHARED_START
from ..memory import Buffer, check_alignment
from ..ordering import Access, Cells
from ..threads import WARP, Strand

# Generic addresses of shared and local memory carry a tag above any CPU address. Parameters and constants lie in
# ordinary memory.
WINDOW_SHIFT = 56
WINDOWS = {"shared": 1, "cluster": 1, "local": 2}
SCOPES = ("cta", "cluster", "gpu", "sys")
CACHE_HINTS = ("L1::", "L2::", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc")
_SPACES = {
    "global": "global",
    "const": "param",
    "param": "param",
    "param::entry": "param",
    "param::func": "param",
    "local": "local",
    "shared": "shared",
    "shared::cta": "shared",
    "shared::cluster": "cluster",
}
ALL = slice(None)


def state_space(d: Decoder) -> str:
    """Take the next state space: global, param (or const), local, shared, cluster, or '' for generic addresses."""
    return _SPACES.get(d.option(*_SPACES), "")


class Place(NamedTuple):
    """The threads at positions `who` of a strand each access an item of `buffer`, whose number is in `items`."""

    buffer: Buffer
    items: np.ndarray
    who: Any
    is_shared: bool = False


def addresses(s: Strand, pointer: Pointer) -> np.ndarray:
    base = s.read(pointer.slot)
    if pointer.offset:
        base = base + np.int64(pointer.offset).astype(base.dtype)
    return base.astype(np.int64)


def places(s: Strand, space: str, at: np.ndarray, size: int, site: int, who: Any = ALL) -> list[Place]:
    """Where the `size` bytes at each of the addresses `at` lie. The addresses are those of positions `who`."""
    if (combined := int(np.bitwise_or.reduce(at))) & size - 1:
        first = int((at & size - 1 != 0).argmax())
        check_alignment(int(at[first]), size, f"the address of a {size}-byte access", _position(who, first))
    if space in ("shared", "cluster"):
        return [_shared(s, at & 0xFFFFFFFF, size, site, who, space == "cluster")]
    if space == "local":
        return [_local(s, at, size, who)]
    if space == "param":
        return _global(s, at + s.team.launch.constant_base, size, who)
    if space or not combined >> WINDOW_SHIFT:
        return _global(s, at, size, who)
    tags, found = at >> WINDOW_SHIFT, []
    for tag in np.unique(tags).tolist():
        part = (tags == tag).nonzero()[0]
        named = {1: "cluster", 2: "local"}.get(tag, "global")
        inside = at[part] - (tag << WINDOW_SHIFT if named != "global" else 0)
        found += places(s, named, inside, size, site, _subset(who, part))
    return found


def _subset(who: Any, part: np.ndarray) -> np.ndarray:
    return part if who is ALL else who[part]


def _position(who: Any, index: int) -> int:
    return index if who is ALL else int(who[index])


def _global(s: Strand, at: np.ndarray, size: int, who: Any) -> list[Place]:
    memory, lowest = s.team.launch.memory, int(at.argmin())
    region = memory.region(int(at[lowest]), int(at[lowest]) + size, _position(who, lowest))
    if int(at.max()) + size <= region.span.end:
        return [Place(region, (at - region.base) // size, who)]
    inside = at <= region.span.end - size
    parts = inside.nonzero()[0], (~inside).nonzero()[0]
    return [place for part in parts for place in _global(s, at[part], size, _subset(who, part))]


def _local(s: Strand, at: np.ndarray, size: int, who: Any) -> Place:
    limit = s.team.launch.local_bytes
    if (outside := (at < 0) | (at + size > limit)).any():
        first = int(outside.argmax())
        message = f"local address {int(at[first])} is outside the thread's {limit} bytes"
        raise Fault(Kind.OUT_OF_BOUNDS, message, _position(who, first))
    return Place(s.team.wave.local, (s.active(s.team.threads)[who] * limit + at) // size, who)


def _shared(s: Strand, at: np.ndarray, size: int, site: int, who: Any, may_be_remote: bool) -> Place:
    team, wave = s.team, s.team.wave
    own = team.block.rank << RANK_SHIFT
    if int(at.min()) >= own + SHARED_START and int(at.max()) + size <= own + team.launch.shared_end:
        base = team.block.base if team.one_block else s.active(team.slots)[who] * wave.stride
        return Place(wave.shared, (at + (base - own)) // size, who, True)
    for index, (address, warp) in enumerate(zip(at.tolist(), warps_of(s)[who].tolist(), strict=True)):
        block, _ = wave.resolve(address, size, size, "the operand", _position(who, index))
        if block.rank != team.block.rank:
            if not may_be_remote:
                message = f"shared address {address:#x} lies in {block}; use the state space .shared::cluster"
                raise Fault(Kind.OUT_OF_BOUNDS, message, _position(who, index))
            block.visit(warp, site)
    return Place(wave.shared, ((at >> RANK_SHIFT) * wave.stride + (at & OFFSET_MASK)) // size, who, True)


def warps_of(s: Strand) -> np.ndarray:
    """The warp, numbered in the wave, of each of the strand's threads."""
    return s.active(s.team.threads) // WARP


def ordinary(s: Strand, who: Any, site: int) -> Access:
    """The access that the threads at positions `who` make now."""
    warps = s.lanes.warps
    by = s.team.first_warp + int(warps[0]) if len(warps) == 1 else warps_of(s)[who, None]
    return s.team.wave.ordering.by_warps(by, site)


def note(s: Strand, place: Place, size: int, site: int, values: np.ndarray | None = None) -> None:
    """List an ordinary access for the search for races between blocks."""
    if traffic := s.team.launch.traffic:
        traffic.note(s.team, s.lanes.index[place.who], place.buffer, place.items, size, site, values)


def load(s: Strand, found: list[Place], size: int, dtype: Any, site: int | None) -> np.ndarray:
    """A row of `dtype` values for each thread. Without a `site`, hazards are not checked."""
    parts = []
    for place in found:
        if place.is_shared and site is not None and (shadow := s.team.wave.shadow):
            with _Positions(place.who):
                shadow.read(Cells(place.items, size), ordinary(s, place.who, site))
        elif site is not None:
            note(s, place, size, site)
        parts.append(place.buffer.gather(place.items, size, dtype))
    if len(found) == 1:
        return parts[0]
    values = np.zeros((s.lanes.count, parts[0].shape[1]), dtype)
    for place, part in zip(found, parts, strict=True):
        values[place.who] = part
    return values


def store(s: Strand, found: list[Place], size: int, values: np.ndarray, site: int | None) -> None:
    """The inverse of `load`."""
    for place in found:
        _store(s, place, size, values if len(found) == 1 else values[place.who], site)


def _store(s: Strand, place: Place, size: int, values: np.ndarray, site: int | None) -> None:
    def changes() -> np.ndarray:
        return np.asarray((place.buffer.gather(place.items, size, values.dtype) != values).any(1))

    if place.is_shared and site is not None and (shadow := s.team.wave.shadow):
        with _Positions(place.who):
            shadow.write(Cells(place.items, size), ordinary(s, place.who, site), changes)
    elif site is not None:
        note(s, place, size, site, values)
    place.buffer.scatter(place.items, size, values)


class _Positions:
    """Renumbers the position in a fault from a place's items to the strand's threads."""

    def __init__(self, who: Any) -> None:
        self.who = who

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Fault):
            error.position = _position(self.who, error.position)


class Flags:
    """The clock that passes through the atomic and volatile accesses of a wave, whatever their address."""

    def __init__(self, wave: Any) -> None:
        self.ordering = wave.ordering
        self.clocks: dict[int, np.ndarray] = {}

    def synchronise(self, s: Strand) -> None:
        peers = self.ordering.peers
        for cluster in np.unique(s.warps // peers).tolist():
            warps = s.warps[s.warps // peers == cluster]
            self.ordering.acquire(warps, self.clocks.get(cluster))
            self.clocks[cluster] = self.ordering.release(warps)
            self.ordering.acquire(warps, self.clocks[cluster])


def synchronise(s: Strand) -> None:
    if s.team.launch.options.checks and s.team.launch.shared_end > SHARED_START:
        s.team.wave.state(Flags).synchronise(s)


class _Polls:
    """What each polling instruction of a team saw last, and the groups of threads that saw the same again."""

    def __init__(self, team: Any) -> None:
        self.seen: dict[tuple[int, int], bytes] = {}
        self.repeating: set[tuple[int, int]] = set()


def yield_when_polling(d: Decoder, pointer: Pointer, results: list[int]) -> None:
    """Make threads that read the same values from the same addresses twice running give way to others."""
    site = d.site

    def note(s: Strand) -> None:
        polls, key = s.team.state(_Polls), (site, int(s.lanes.index[0]))
        sight = b"".join(s.read(slot).tobytes() for slot in (pointer.slot, *results))
        if polls.seen.get(key) == sight:
            polls.repeating.add(key)
        else:
            polls.seen[key] = sight
            polls.repeating.discard(key)
            s.team.launch.idle_rounds = 0

    def explain(s: Strand) -> str:
        return f"polls address {int(addresses(s, pointer)[0]):#x}, whose value does not change"

    d.reads += results
    d.emit(note)
    d.emit(Gate(lambda s: (site, int(s.lanes.index[0])) not in s.team.state(_Polls).repeating, explain, patience=1))
