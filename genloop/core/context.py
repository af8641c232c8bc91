"""The caches, their bindings and a lock. Nothing else calls the decoder."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.planner import Planner
from genloop.errors import NumericsError
from genloop.executor.conditioning import Span
from genloop.executor.passes import Chunk, Read
from genloop.executor.placement import Placement, Route
from genloop.executor.runner import Feed
from genloop.kv import recurrent
from genloop.kv.cache import Slot
from genloop.kv.prefixes import LivePrefixes, Marks
from genloop.loading.decoder import Decoder
from genloop.manifest import PLACES, TOTAL_LENGTH
from genloop.runtime.device import Rows

# Encodes the images of some inputs. Returns the other inputs, and the images.
ImageReader = Callable[[Mapping[str, Any]], tuple[dict[str, Any], list[Span]]]


class Context:
    def __init__(
        self, decoder: Decoder, route: Route, read_images: ImageReader | None = None, prefix_reuse: bool | str = "auto"
    ) -> None:
        manifest, stage = decoder.manifest, decoder.stage
        self.vocab_size, self.length, self.eos_ids = manifest.vocab_size, manifest.context_length, manifest.eos_ids
        self.route, self.read_images, self.stage = route, read_images, stage
        self._threshold, self._is_hybrid = manifest.long_rope, bool(manifest.names.states)
        self._limit, self._placement = decoder.logit_limit, Placement(decoder, route)
        self._feed = feed = self._placement.first
        self.device, self.cache = self._placement.device, feed.cache
        self.ports, self.embedder, self._planner = feed.ports, feed.embedder, Planner(decoder, feed.ports)
        is_plain = not (self._threshold or self._is_hybrid or self.ports.inputs or self.embedder)
        self._steps = (
            is_plain and stage.device.reads_inputs_in_place and bool({PLACES, TOTAL_LENGTH} & stage.inputs.keys())
        )
        self._is_invariant = all(each.is_invariant for each in (stage, decoder.embedding) if each)
        self._is_float32 = decoder.prepared.precision == "fp32"
        self._prefix_reuse = prefix_reuse
        self._prefixes = LivePrefixes(_cached_marks)
        self._lock = threading.RLock()
        self.calling_back: int | None = None  # the thread whose pass may be inside a callback for a further input
        self.last_dropped: Slot | None = None  # of a sequence with images, kept for its prefix
        self.passes = 0
        self.computed_tokens = 0

    def is_invariant(self, slot: Slot) -> bool:
        """Whether the slot's logits have the same bits however its tokens are cut into passes."""
        return self._is_invariant and slot.given.adapter is None

    def rounds_by_pass(self, slot: Slot) -> bool:
        """Whether another cut into passes can move the slot's logits by enough to change its tokens."""
        return not (self.is_invariant(slot) or self._is_float32)

    def reuses_prefixes(self, slot: Slot) -> bool:
        """Whether the slot may start from what unrelated sequences have cached."""
        return self.is_invariant(slot) if self._prefix_reuse == "auto" else bool(self._prefix_reuse)

    def keep_cache_for(self, queue: Sized) -> None:
        """While that queue has members, an idle cache keeps its memory, and so the prefixes in it."""
        with self._lock:
            self._placement.queues.add(queue)

    def evaluate(self, reads: list[Read]) -> None:
        """Fills each read's logits, in as few passes as fit. A slot's `cached` advances only after a pass succeeds."""
        with self._lock, self.device.scope():
            groups: dict[tuple[bool, Feed, Hashable], list[Read]] = {}
            for whole in reads:
                if whole.slot.row < 0 and whole.slot.given.spans:  # an image is long, and often asked about again
                    self.reuse(whole.slot, whole.tokens)
                feed = self._placement.feed_of(whole.slot, len(whole.tokens))
                company = self._planner.company(whole)
                for long, read in whole.sides(self._threshold).items() if self._threshold else [(False, whole)]:
                    groups.setdefault((long, feed, company), []).append(read)
            for (long, feed, _), group in sorted(groups.items(), key=lambda item: item[0][0]):
                self._evaluate(feed, group, long)

    def _evaluate(self, feed: Feed, reads: list[Read], long: bool) -> None:
        for read in reads:
            self._take_side(read.slot, long)
            self._prefixes.grown.add(read.slot)
            if long and self._planner.picks_tables and read.whole is not None and len(read.tokens) <= self._threshold:
                read.tokens = read.whole[: self._threshold + 1]
        held = reads[0].slot.cached
        feed.cache.reserve([read.slot for read in reads], max(len(read.tokens) for read in reads))
        for read in reads:
            slot = read.slot
            slot.cached = min(slot.cached, len(read.tokens) - len(read.logits))
            if self._is_hybrid:
                recurrent.fall_back(slot)
            if long and self._planner.picks_tables and slot.cached < self._threshold:
                slot.cached = 0
        waiting = [read for read in reads if read.remaining]
        while waiting:
            chunks = self._planner.next_pass(waiting)
            self._run(feed, chunks)
            self.passes += 1
            for chunk in chunks:
                if len(chunk.logits) and not abs(float(chunk.logits.max())) <= self._limit:  # as NaN never is
                    raise self._overflow(self.device.to_host(chunk.logits, copy=False), len(chunk.history))
                chunk.slot.cached += len(chunk.tokens)
                chunk.slot.passes += 1
                self.computed_tokens += len(chunk.tokens)
            waiting = [read for read in waiting if read.remaining]
        if len(reads) == 1:  # with no padding and no move, what lay beyond the read is untouched
            reads[0].slot.cached = max(reads[0].slot.cached, held)

    def _run(self, feed: Feed, chunks: list[Chunk]) -> None:
        try:
            self.calling_back = threading.get_ident() if self.ports.inputs else None
            feed.run(chunks)
            self.calling_back = None
        except BaseException:  # an interrupt could skip a `finally`
            self.calling_back = None
            raise

    @staticmethod
    def _take_side(slot: Slot, long: bool) -> None:
        """Comes before anything that raises `cached`."""
        if slot.long != long:
            slot.cached, slot.long = 0, long
        slot.forget_stale_snapshots()

    def next_logits(self, slot: Slot, tokens: NDArray[np.int64], length: int) -> Rows:
        """The read-only row after `tokens[:length]`. The next call for this slot may overwrite it."""
        position = length - 1
        if not self._steps or slot.cached < position or slot.given.adapter:
            rows = self.device.new_rows(1, self.vocab_size)
            self.evaluate([Read(slot, tokens[:length], rows)])
            return self.device.frozen(rows[0])
        with self._lock:
            stepper = self._feed.stepper(slot, length)
            slot.cached = position
            if not stepper.run(tokens.item(position), position):
                raise self._overflow(stepper.logits[None], length)
            slot.cached = length
            self._prefixes.grown.add(slot)
            slot.passes += 1
            self.passes += 1
            self.computed_tokens += 1
            return stepper.logits

    def share(self, slot: Slot, tokens: NDArray[np.int64], source: Slot | None, length: int) -> None:
        """Gives `slot`, which is for `tokens`, what it lacks of the first `length` positions of `source`.

        If a closed sequence has left a row that begins alike, a new slot takes that row, and only the rest is copied.
        """
        with self._lock:
            self._take_side(slot, source.long if source else slot.long)
            self._prefixes.grown.add(slot)
            cache = self._placement.feed_of(slot, len(tokens)).cache
            if slot.row < 0 and self._takes_leftovers(slot):
                reusable, row = cache.leftovers.longest(_marks(slot, tokens))
                if reusable and row is not None:
                    cache.adopt(slot, row, reusable)
            if source:
                length = min(length, source.cached)
                cache.fill(slot, self._placement.feed_of(source).cache, source, length)
                slot.snapshots = slot.snapshots | {n: state for n, state in source.snapshots.items() if n <= length}

    def _takes_leftovers(self, slot: Slot) -> bool:
        return bool(slot.family) or self.reuses_prefixes(slot)

    def reuse(self, slot: Slot, tokens: NDArray[np.int64]) -> None:
        """Gives `slot` the longest prefix of `tokens`, but for the last one, that is cached anywhere, if it may."""
        if not self.reuses_prefixes(slot):
            return
        with self._lock:
            self._take_side(slot, 0 < self._threshold < len(tokens))
            length, source = self._prefixes.longest(_marks(slot, tokens[:-1]))
            self.share(slot, tokens[:-1], source if length > slot.cached else None, length)

    def release(self, slot: Slot) -> None:
        """What the slot has cached stays for a later sequence to reuse, until its row is needed."""
        with self._lock:
            is_reusable = slot.cached and not self._is_hybrid and self._takes_leftovers(slot)
            self._placement.release(slot, _cached_marks(slot) if is_reusable else None)

    def trim(self) -> None:
        with self._lock:
            self.last_dropped = None
            for feed in self._placement.feeds:
                feed.cache.trim()

    def download(self, slot: Slot, length: int) -> list[NDArray[Any]]:
        """Nothing for a hybrid, whose keys and values are of no use without its state."""
        with self._lock:
            if self._is_hybrid or slot.long != (0 < self._threshold < length):
                return []
            return self._placement.feed_of(slot).cache.download(slot, length)

    def upload(self, slot: Slot, parts: list[Any], length: int) -> bool:
        with self._lock:
            self._take_side(slot, 0 < self._threshold < length)
            self._prefixes.grown.add(slot)
            return self._placement.feed_of(slot, length).cache.upload(slot, parts, length)

    def _overflow(self, logits: NDArray[np.float32], end: int) -> NumericsError:
        """For rows of which the last follows `end` tokens."""
        index, peak = next((i, peak) for i, peak in enumerate(logits.max(axis=1)) if not abs(peak) <= self._limit)
        what = "NaN" if math.isnan(peak) else peak if math.isinf(peak) else f"{peak:.3g}, past the range of float16"
        return NumericsError(
            f"The decoder's logits at position {end - len(logits) + index} are {what}. "
            "The weights are damaged or the model overflows: export it again, or at a higher precision."
        )


def _marks(slot: Slot, tokens: NDArray[np.int64]) -> Marks:
    marks = slot.given.marks(tokens, slot.long)
    return marks ^ slot.family if slot.family else marks


def _cached_marks(slot: Slot) -> Marks:
    if slot.label is None:
        return np.empty(0, np.int64)
    # Another thread lowers `cached` before it changes a token or an image, so `cached` is read again afterwards.
    marks = _marks(slot, slot.label[: slot.cached].copy())
    return marks[: slot.cached]
