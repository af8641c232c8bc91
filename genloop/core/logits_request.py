"""What the `Context` is asked for."""

from dataclasses import dataclass
from typing import Any

from genloop.arrays import Tokens
from genloop.core.state import SequenceState
from genloop.executor.passes import Chunk
from genloop.runtime.device import Rows


@dataclass(slots=True)
class LogitsRequest:
    """Asks that `tokens` be cached, and for the logits after each of the last k of them."""

    state: SequenceState
    tokens: Tokens  # the state's tokens or a beginning of them, perhaps with a draft at the end
    # Where the result goes: float32 [k, vocab], with k = 0 if no logits are wanted. None asks for one row in a borrowed
    # buffer: `evaluate` sets a read-only [1, vocab], which the state's next step may overwrite.
    # Such a request must be evaluated alone.
    logits: Rows = None
    outputs: dict[str, Any] | None = None  # extra outputs at the last token, by name, to be filled
    whole_prompt: Tokens | None = None  # where only a part of a prompt is read, and no logits are wanted yet

    @property
    def remaining(self) -> int:
        """How many of its tokens have yet to be computed."""
        return len(self.tokens) - self.state.slot.cached

    def next_chunk(self, count: int) -> Chunk:
        """Its next `count` uncached tokens, with the rows of `logits` that belong to them."""
        start = self.state.slot.cached
        end = start + count
        first_wanted = len(self.tokens) - len(self.logits)
        logits = self.logits[max(0, start - first_wanted) : max(0, end - first_wanted)]
        outputs = self.outputs if end == len(self.tokens) else None
        return Chunk(self.state.slot, self.state.conditioning, self.tokens[:end], start, logits, outputs)
