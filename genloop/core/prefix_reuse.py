"""Gives a sequence the positions that others have cached: its origin's at a fork, and anyone's before a prompt."""

import weakref
from collections import deque

from genloop.arrays import Tokens, shared_length
from genloop.core.state import SequenceState
from genloop.executor.conditioning import PrefixDigests
from genloop.executor.executor import Executor
from genloop.kv.cache import Slot
from genloop.kv.prefixes import PrefixIndex, PrefixKeys
from genloop.kv.recurrent import rewind_to_snapshot, share_snapshots

# What a slot's cached positions are of: its state's ids, digests and prefix group. That stays right while `cached`
# falls, and outlives the state.
_Content = tuple[Tokens, PrefixDigests, int]


class PrefixReuse:
    """Indexes the cached prefixes of open sequences, and keeps no sequence alive. The caller holds the lock."""

    def __init__(self, executor: Executor, *, is_recurrent: bool) -> None:
        self._executor = executor
        self._is_recurrent = is_recurrent
        self._slots: dict[weakref.ref[SequenceState], Slot] = {}
        self.contents: dict[Slot, _Content] = {}
        self._index = PrefixIndex[Slot]()  # it is brought up to date only when it is asked
        self.grown: set[Slot] = set()  # since then. A decode step adds to this and to `contents` itself, for speed
        self.dropped: deque[weakref.ref[SequenceState]] = deque()  # states that have been garbage-collected

    def note_growth(self, state: SequenceState) -> None:
        """Comes before anything that raises `cached`, for a state whose prefixes others may reuse."""
        slot = state.slot
        if slot not in self.contents:
            self._slots.setdefault(weakref.ref(state, self.dropped.append), slot)
        self.contents[slot] = (state.ids, state.conditioning.digests, state.prefix_group)
        self.grown.add(slot)

    def release_dropped(self) -> None:
        """A sequence that was never closed leaves its prefix too."""
        while self.dropped:
            slot = self._slots.get(self.dropped[0])
            if slot is not None:
                self._release(slot, self._cached_keys(slot) if slot in self.contents else None)
                del self._slots[self.dropped[0]]
            self.dropped.popleft()

    def release(self, state: SequenceState, *, leaves_prefix: bool) -> None:
        slot = state.slot
        self._release(slot, keys_of(state, state.ids[: slot.cached]) if leaves_prefix else None)
        self._slots.pop(weakref.ref(state), None)

    def reuse(self, state: SequenceState, tokens: Tokens) -> None:
        """Gives the state, which begins with `tokens`, the longest prefix of them that an open or closed one has."""
        keys = keys_of(state, tokens)
        length, source = self._longest(keys)
        self._fill(state, len(tokens), keys, source if length > state.slot.cached else None, length)
        self.note_growth(state)  # the search has indexed it as it was before

    def fill_fork(self, fork: SequenceState, origin: SequenceState, *, may_use_freed: bool) -> None:
        """Where positions are copied, a row that a closed sequence has left may save most of the copy."""
        source = origin.slot
        length = min(source.cached, origin.length)
        if length and source.cache is not None:
            copies_less = may_use_freed and not source.cache.shares_positions
            self._fill(fork, length, keys_of(fork, fork.ids[:length]) if copies_less else None, source, length)

    def _fill(self, state: SequenceState, room: int, keys: PrefixKeys | None, source: Slot | None, length: int) -> None:
        slot = state.slot
        if source is not None:
            room = max(room, self._executor.room_to_copy(source))
        cache = self._executor.place(slot, state.conditioning, room)
        if keys is not None:
            peers = self._executor.peers(cache, state.conditioning)
            cache.fill_from_freed(slot, keys, max(peers, key=lambda peer: peer.longest_freed(keys)))
        if source is not None:
            length = min(length, source.cached)
            share_snapshots(slot, source, length)  # first, so that `cached` never rises past one that is missing
            cache.fill(slot, source, length)
            if self._is_recurrent:
                rewind_to_snapshot(slot)

    def _release(self, slot: Slot, keys: PrefixKeys | None) -> None:
        is_reusable = slot.cached and not self._is_recurrent  # recurrent state goes with its sequence
        self._executor.release(slot, keys if is_reusable else None)
        self.grown.discard(slot)
        self._index.discard(slot)
        self.contents.pop(slot, None)

    def _longest(self, keys: PrefixKeys) -> tuple[int, Slot | None]:
        for slot in self.grown:
            self._refresh(slot)
        self.grown.clear()
        while True:
            length, source = self._index.longest(keys)
            if source is None or not length:
                return 0, None
            if shared_length(self._cached_keys(source), keys) >= length:
                return length, source
            self._refresh(source)  # it has been rewound

    def _refresh(self, slot: Slot) -> None:
        self._index.put(slot, self._cached_keys(slot))

    def _cached_keys(self, slot: Slot) -> PrefixKeys:
        # Another thread lowers `cached` before it changes a token or an image, so `cached` is read again afterwards.
        ids, digests, group = self.contents[slot]
        return digests.keys(ids[: slot.cached], slot.long_rope, group)[: slot.cached]


def keys_of(state: SequenceState, tokens: Tokens, long_rope: bool | None = None) -> PrefixKeys:
    """In that regime of a long rope, or in the one that the state is in."""
    is_long = state.slot.long_rope if long_rope is None else long_rope
    return state.conditioning.digests.keys(tokens, is_long, state.prefix_group)
