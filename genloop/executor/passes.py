"""Requests for logits, and the chunks into which they are cut."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.executor.conditioning import Span
from genloop.kv.cache import Slot
from genloop.runtime.device import Rows

PASS_TOKENS = 256  # the most tokens in one pass: bounds scratch memory, and the wait after Ctrl-C


@dataclass(slots=True)
class Read:
    """A request for the logits after each of the last tokens of `tokens`, which is a sequence or its beginning."""

    slot: Slot
    tokens: NDArray[np.int64]
    logits: Rows  # [k, vocab], to be filled
    outputs: dict[str, Any] | None = None  # further ones at the last token, to be filled
    whole: NDArray[np.int64] | None = None  # with no logits wanted: the prompt that these tokens begin

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.slot.cached

    def chunk(self, count: int) -> "Chunk":
        start, first = self.slot.cached, len(self.tokens) - len(self.logits)
        end = start + count
        rows = self.logits[max(0, start - first) : max(0, end - first)]
        outputs = self.outputs if end == len(self.tokens) else None
        return Chunk(self.slot, self.tokens[start:end], rows, self.tokens[:end], outputs)

    def sides(self, threshold: int) -> "dict[bool, Read]":
        """The rows within a long rope's threshold, and those past it. Each needs a cache made with its own tables."""
        length = len(self.tokens if self.whole is None else self.whole)
        short = threshold - (length - len(self.logits))  # how many of the rows
        if length <= threshold or short <= 0:
            return {length > threshold: self}
        within = Read(self.slot, self.tokens[:threshold], self.logits[:short])
        return {False: within, True: dataclasses.replace(self, logits=self.logits[short:])}


@dataclass(slots=True)
class Chunk:
    """Tokens of one sequence that go through the decoder together. They follow the slot's cached ones."""

    slot: Slot
    tokens: NDArray[np.int64]
    logits: Rows  # [k, vocab], to be filled for the last k tokens; k may be 0
    history: NDArray[np.int64]  # up to and including these tokens
    outputs: dict[str, Any] | None

    @property
    def spans(self) -> list[tuple[Span, range]]:
        """Each image that has features in the chunk, with those rows of them."""
        bounds, found = (self.slot.cached, len(self.history)), []
        for span in self.slot.given.spans:
            if span.positions[-1] >= bounds[0] and (rows := range(*span.positions.searchsorted(bounds))):
                found.append((span, rows))
        return found
