"""The cache, its bindings and a lock. Nothing else calls the decoder."""

import enum
import itertools
import math
import threading
import weakref
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.cache import Slot
from genloop.core.capture import CapturePolicy
from genloop.core.copying import CopyingFeed
from genloop.core.feed import PASS_TOKENS, Chunk, Feed
from genloop.core.packed import PackedFeed
from genloop.core.padded import PaddedFeed
from genloop.errors import NumericsError
from genloop.loading.manifest import PLACES, Manifest
from genloop.prefix import shared_length
from genloop.runtime.device import Device, Rows
from genloop.runtime.stage import Binding, Stage

FIRST_TIER = 1024  # tokens; each further tier holds four times as many


class Route(enum.Enum):
    """How the cache meets the graph."""

    CAPTURED = "graph capture"
    SHARED = "a shared cache"
    COPYING = "a cache that is copied at each pass"


@dataclass(slots=True)
class Read:
    """A request for the logits after each of the last tokens of `tokens`, which is a sequence or its beginning."""

    slot: Slot
    tokens: NDArray[np.int64]
    logits: Rows  # [k, vocab], to be filled

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.slot.cached

    def chunk(self, count: int) -> Chunk:
        start, first = self.slot.cached, len(self.tokens) - len(self.logits)
        rows = self.logits[max(0, start - first) : max(0, start + count - first)]
        return Chunk(self.slot, self.tokens[start : start + count], rows)


class Context:
    def __init__(self, stage: Stage, manifest: Manifest, route: Route) -> None:
        self.vocab_size, self.length, self.eos_ids = manifest.vocab_size, manifest.context_length, manifest.eos_ids
        self.route, self._stage, self._manifest = route, stage, manifest
        self.device = Device() if route is Route.COPYING else stage.device  # where the cache and the logits are
        self._policy = CapturePolicy[Binding](stage.release_graph) if route is Route.CAPTURED else None
        self._queues: weakref.WeakSet[Sized] = weakref.WeakSet()
        self._feed = self._new_feed()
        self.cache = self._feed.cache
        # On the CPU, one cache serves all, since pages that are never written are free. On a GPU a row costs its whole
        # capacity, so sequences are kept in tiers by length. Without views, each sequence has a cache of its own.
        self._tiers = {0: self._feed}
        self._feeds: weakref.WeakKeyDictionary[Slot, Feed] = weakref.WeakKeyDictionary()
        self._steps = stage.device.is_cpu and manifest.names.mask not in stage.inputs
        self._lock = threading.RLock()
        self.passes = 0
        self.computed_tokens = 0

    def _new_feed(self) -> Feed:
        kind = (
            CopyingFeed if self.route is Route.COPYING else PackedFeed if PLACES in self._stage.inputs else PaddedFeed
        )
        feed, queues = kind(self._stage, self._manifest, self.device, self._policy), self._queues
        feed.cache.is_awaited = lambda: any(map(len, queues))
        return feed

    def keep_cache_for(self, queue: Sized) -> None:
        """While that queue has members, an idle cache keeps its memory, and so the prefixes in it."""
        with self._lock:
            self._queues.add(queue)

    def _feed_of(self, slot: Slot, length: int = 0) -> Feed:
        """Where the slot is, after moving it to a tier that suits `length` tokens."""
        if self.device.pages_are_lazy:
            return self._feed
        current = self._feeds.get(slot)
        if not self.device.has_views:
            return current or self._feeds.setdefault(slot, self._new_feed())
        tier = next(tier for tier in itertools.count() if length <= FIRST_TIER << 2 * tier)
        if current and tier <= next(number for number, feed in self._tiers.items() if feed is current):
            return current
        feed = self._tiers.get(tier) or self._tiers.setdefault(tier, self._new_feed())
        if current and slot.row >= 0:
            stand_in = Slot()
            feed.cache.fill(stand_in, current.cache, slot, slot.cached)
            current.release(slot, None)
            self._feeds[slot] = feed
            if stand_in.cached:
                feed.cache.adopt(slot, stand_in.row, stand_in.cached)
        self._feeds[slot] = feed
        return feed

    def evaluate(self, reads: list[Read]) -> None:
        """Fills each read's logits, in as few passes as fit. A slot's `cached` advances only after a pass succeeds."""
        with self._lock, self.device.scope():
            groups: dict[Feed, list[Read]] = {}
            for read in reads:
                groups.setdefault(self._feed_of(read.slot, len(read.tokens)), []).append(read)
            for feed, group in groups.items():
                self._evaluate(feed, group)

    def _evaluate(self, feed: Feed, reads: list[Read]) -> None:
        held = reads[0].slot.cached
        feed.cache.reserve([read.slot for read in reads], max(len(read.tokens) for read in reads))
        for read in reads:
            read.slot.cached = min(read.slot.cached, len(read.tokens) - len(read.logits))
        waiting = reads
        while waiting:
            chunks = _plan(waiting, self._stage.pass_tokens or PASS_TOKENS)
            feed.run(chunks)
            self.passes += 1
            for chunk in chunks:
                if len(chunk.logits) and not math.isfinite(chunk.logits.max()):  # NaN anywhere makes the maximum NaN
                    raise _not_finite(
                        self.device.to_host(chunk.logits, copy=False), chunk.slot.cached + len(chunk.tokens)
                    )
                chunk.slot.cached += len(chunk.tokens)
                self.computed_tokens += len(chunk.tokens)
            waiting = [read for read in waiting if read.remaining]
        if len(reads) == 1:  # with no padding and no move, what lay beyond the read is untouched
            reads[0].slot.cached = max(reads[0].slot.cached, held)

    def next_logits(self, slot: Slot, tokens: NDArray[np.int64], length: int) -> Rows:
        """The read-only row after `tokens[:length]`. The next call for this slot may overwrite it."""
        position = length - 1
        if not self._steps or slot.cached < position:
            rows = self.device.new_rows(1, self.vocab_size)
            self.evaluate([Read(slot, tokens[:length], rows)])
            return self.device.frozen(rows[0])
        with self._lock:
            stepper = self._feed.stepper(slot, length)
            slot.cached = position
            if not stepper.run(tokens.item(position), position):
                raise _not_finite(stepper.logits[None], length)
            slot.cached = length
            self.passes += 1
            self.computed_tokens += 1
            return stepper.logits

    def share(self, slot: Slot, tokens: NDArray[np.int64], source: Slot | None, length: int) -> None:
        """Gives `slot`, which is for `tokens`, what it lacks of the first `length` positions of `source`.

        If a closed sequence has left a row that begins alike, a new slot takes that row, and only the rest is copied.
        """
        with self._lock:
            origin = source and self._feed_of(source).cache
            cache = self._feed_of(slot, max(len(tokens), origin.capacity if origin else 0)).cache
            leftovers = ((shared_length(old, tokens), row) for row, old in cache.leftovers.items() if slot.row < 0)
            reusable, row = max(leftovers, default=(0, 0))
            if reusable:
                cache.adopt(slot, row, reusable)
            if source and origin:
                cache.fill(slot, origin, source, min(length, source.cached))

    def reuse(self, slot: Slot, tokens: NDArray[np.int64]) -> None:
        """Gives `slot` the longest prefix of `tokens` that is cached anywhere."""
        with self._lock:
            others = [other for feed in self._all_feeds() for other in feed.cache.slots if other.label is not None]
            # Another thread lowers `cached` before it changes a token, so `cached` is read after the comparison.
            shares = [(min(shared_length(other.label, tokens), other.cached), other) for other in others]
            length, source = max(shares, key=lambda share: share[0], default=(0, None))
            self.share(slot, tokens, source if length > slot.cached else None, length)

    def release(self, slot: Slot) -> None:
        """What the slot has cached stays for a later sequence to reuse, until its row is needed."""
        with self._lock:
            label = slot.label[: slot.cached].copy() if slot.label is not None and slot.cached else None
            self._feeds.pop(slot, self._feed).release(slot, label)

    def trim(self) -> None:
        with self._lock:
            for feed in self._all_feeds():
                feed.cache.trim()

    def _all_feeds(self) -> set[Feed]:
        return {*self._tiers.values(), *self._feeds.values()}

    def download(self, slot: Slot, length: int) -> list[NDArray[Any]]:
        with self._lock:
            return self._feed_of(slot).cache.download(slot, length)

    def upload(self, slot: Slot, parts: list[Any], most: int) -> bool:
        with self._lock:
            return self._feed_of(slot, most).cache.upload(slot, parts, most)


def _plan(reads: list[Read], budget: int) -> list[Chunk]:
    """Shares one pass among the reads. Short ones go whole, and long ones split what is left."""
    chunks = []
    reads = sorted(reads, key=lambda read: read.remaining)[:budget]
    for index, read in enumerate(reads):
        count = min(read.remaining, budget // (len(reads) - index))
        chunks.append(read.chunk(count))
        budget -= count
    return chunks


def _not_finite(logits: NDArray[np.float32], end: int) -> NumericsError:
    """For rows of which the last follows `end` tokens."""
    index, peak = next((index, peak) for index, peak in enumerate(logits.max(axis=1)) if not math.isfinite(peak))
    return NumericsError(
        f"The decoder's logits at position {end - len(logits) + index} are {'NaN' if math.isnan(peak) else peak}. "
        "The weights are damaged or the model overflows: export it again, or at a higher precision."
    )
