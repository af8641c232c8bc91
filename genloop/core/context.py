"""The cache, its bindings and a lock. `evaluate` is the only caller of the decoder."""

import math
import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from genloop.core.cache import Slot
from genloop.core.feed import PASS_TOKENS, Chunk
from genloop.core.packed import PackedFeed
from genloop.core.padded import PaddedFeed
from genloop.errors import NumericsError
from genloop.loading.manifest import PLACES, Manifest
from genloop.runtime.device import Device
from genloop.runtime.stage import Stage


@dataclass(slots=True)
class Read:
    """A request for the logits after each of the last tokens of `tokens`, which is a sequence or its beginning."""

    slot: Slot
    tokens: NDArray[np.int64]
    logits: NDArray[np.float32]  # [k, vocab], to be filled

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.slot.cached

    def chunk(self, count: int) -> Chunk:
        start, first = self.slot.cached, len(self.tokens) - len(self.logits)
        rows = self.logits[max(0, start - first) : max(0, start + count - first)]
        return Chunk(self.slot, self.tokens[start : start + count], rows)


class Context:
    def __init__(self, stage: Stage, manifest: Manifest, device: Device) -> None:
        self.vocab_size, self.length, self.eos_ids = manifest.vocab_size, manifest.context_length, manifest.eos_ids
        self._feed = (PackedFeed if PLACES in stage.inputs else PaddedFeed)(stage, manifest, device)
        self.cache = self._feed.cache
        self._lock = threading.RLock()
        self.passes = 0
        self.computed_tokens = 0

    def evaluate(self, reads: list[Read]) -> None:
        """Fills each read's logits, in as few passes as fit. A slot's `cached` advances only after a pass succeeds."""
        with self._lock:
            held = [read.slot.cached for read in reads]
            self.cache.reserve([read.slot for read in reads], max(len(read.tokens) for read in reads))
            for read in reads:
                read.slot.cached = min(read.slot.cached, len(read.tokens) - len(read.logits))
            waiting = reads
            while waiting:
                chunks = _plan(waiting)
                self._feed.run(chunks)
                self.passes += 1
                for chunk in chunks:
                    _check_finite(chunk)
                    chunk.slot.cached += len(chunk.tokens)
                    self.computed_tokens += len(chunk.tokens)
                waiting = [read for read in waiting if read.remaining]
            if len(reads) == 1:  # with no padding and no move, what lay beyond the read is untouched
                reads[0].slot.cached = max(reads[0].slot.cached, held[0])

    def fork(self, slot: Slot) -> Slot:
        with self._lock:
            return self.cache.fork(slot)

    def release(self, slot: Slot) -> None:
        with self._lock:
            self.cache.release(slot)
            self._feed.forget_old_buffers()


def _plan(reads: list[Read]) -> list[Chunk]:
    """Shares one pass among the reads. Short ones go whole, and long ones split what is left."""
    chunks, budget = [], PASS_TOKENS
    reads = sorted(reads, key=lambda read: read.remaining)[:PASS_TOKENS]
    for index, read in enumerate(reads):
        count = min(read.remaining, budget // (len(reads) - index))
        chunks.append(read.chunk(count))
        budget -= count
    return chunks


def _check_finite(chunk: Chunk) -> None:
    for index, row in enumerate(chunk.logits):
        if not math.isfinite(peak := row.max()):  # NaN anywhere makes the maximum NaN
            position = chunk.slot.cached + len(chunk.tokens) - len(chunk.logits) + index
            raise NumericsError(
                f"The decoder's logits at position {position} are {'NaN' if math.isnan(peak) else peak}. "
                "The weights are damaged or the model overflows: export it again, or at a higher precision."
            )
