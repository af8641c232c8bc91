"""What every KV cache does. `blocks.py` has the native kernels' one, and `rows.py` that of all other attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from genloop.kv.prefixes import PrefixKeys
from genloop.runtime.device import Buffer

STRIP = 16  # capacities and copies are whole strips of positions
_RESERVE_BYTES = 64 << 20
_RESERVE_TOKENS = 2560


class Format(NamedTuple):
    """What one of a cache's buffers holds for each position: `[heads, width]` of that type."""

    heads: int
    width: int
    dtype: np.dtype[Any]

    @property
    def head_bytes(self) -> int:
        return self.width * self.dtype.itemsize


class Slot:
    """A sequence's place in a cache. That place is free again once the slot is released or garbage-collected."""

    __slots__ = ("__weakref__", "bound_step", "cache", "cached", "long_rope", "row", "snapshots")

    def __init__(self) -> None:
        self.cache: Cache | None = None  # the one that holds its positions
        self.row = -1  # in a cache of rows; -1 while it has none
        self.cached = 0  # the cache is valid for exactly this many of the sequence's first tokens
        self.long_rope = False  # whether its keys were rotated with a long rope's long tables
        self.snapshots: dict[int, list[Buffer]] = {}  # recurrent state, by the number of tokens that it has seen
        self.bound_step: Any = None  # the executor's. The cache drops it before the place moves or is shared

    def forget_stale_snapshots(self) -> None:
        """A snapshot beyond `cached` is of tokens that are gone. It must be dropped before `cached` rises again."""
        if self.snapshots:
            self.snapshots = {length: state for length, state in self.snapshots.items() if length <= self.cached}

    def forget_all(self) -> None:
        self.cached = 0
        self.snapshots = {}
        self.bound_step = None


class Cache(ABC):
    """Keys and values, in buffers that serve as both past and present. It knows no tokens.

    Each method leaves every slot valid if it is interrupted or runs out of memory. The caller holds the lock.
    `has_waiting_requests` tells whether more sequences are about to come, which may want what others have left.
    """

    shares_positions: bool  # whether `fill` shares positions, and does not copy them

    def __init__(self, formats: Sequence[Format], has_waiting_requests: Callable[[], bool]) -> None:
        self._formats = formats  # of the buffers
        self.bytes_per_token = sum(each.heads * each.head_bytes for each in formats)
        self.buffers: list[Buffer] = []  # a new list whenever they are replaced, which outdates all bindings
        self._has_waiting_requests = has_waiting_requests
        # How much of what closed sequences leave stays in memory.
        self._reserve_tokens = max(_RESERVE_TOKENS, _RESERVE_BYTES // self.bytes_per_token)

    @property
    @abstractmethod
    def slots(self) -> list[Slot]:
        """Those that have a place here."""

    @abstractmethod
    def bytes_in_use(self) -> int:
        """For the slots' cached positions. A position that several share counts once."""

    @abstractmethod
    def reserve(self, slots: Sequence[Slot], length: int) -> None:
        """Comes before passes that take these slots up to `length`. What lies past a slot's `cached` may be lost."""

    @abstractmethod
    def fill(self, slot: Slot, source: Slot, length: int) -> None:
        """Gives `slot` what it lacks of the first `length` positions of `source`, whose cache is of this kind."""

    @abstractmethod
    def release(self, slot: Slot, prefix_keys: PrefixKeys | None = None) -> None:
        """Frees the slot's place. With `prefix_keys`, which say what it holds, it may serve a later sequence."""

    @abstractmethod
    def longest_freed(self, keys: PrefixKeys) -> int:
        """The length of the longest prefix of `keys` that a released slot has left here."""

    @abstractmethod
    def fill_from_freed(self, slot: Slot, keys: PrefixKeys, source: Self) -> None:
        """Gives `slot` what it lacks of that prefix in `source`, which is this cache or another of its kind."""

    @abstractmethod
    def download(self, slot: Slot, length: int) -> list[NDArray[Any]]:
        """The slot's whole strips as `[heads, positions, width]` arrays. A partial one may hold another's data."""

    @abstractmethod
    def upload(self, slot: Slot, parts: Sequence[Any], max_length: int) -> bool:
        """Gives a new slot the bytes of `download`'s arrays. False if they have another shape, or are too long."""

    @abstractmethod
    def trim(self) -> None:
        """Gives the memory back that no slot's cached positions use, where the device can."""

    def close(self) -> None:
        """Frees the memory, which slots would otherwise keep. Nothing may be called after."""
        for slot in self.slots:
            slot.forget_all()
        self.buffers = []


def round_up(length: int, unit: int = STRIP) -> int:
    return -(-length // unit) * unit


def uploaded_length(parts: Sequence[Any], formats: Sequence[Format], max_length: int) -> int:
    """How many positions these `[heads, positions, width]` bytes have, or 0 if they are not of that shape."""
    length = parts[0].shape[1] if np.ndim(parts[0]) == 3 else 0
    has_shapes = list(map(np.shape, parts)) == [(each.heads, length, each.head_bytes) for each in formats]
    is_valid = has_shapes and all(part.dtype == np.uint8 for part in parts)
    return length if is_valid and length <= max_length and length % STRIP == 0 else 0
