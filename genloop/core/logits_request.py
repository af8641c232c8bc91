"""What the `Context` is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from genloop.arrays import Tokens
from genloop.core.state import SequenceState
from genloop.executor.outputs import Outputs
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
    outputs: Outputs | None = None  # extra outputs at some of its positions, to be filled. It needs `logits`
    whole_prompt: Tokens | None = None  # where only a part of a prompt is read, and no logits are wanted yet
    branches: Sequence[Chunk] = ()  # a tree's further paths, with empty slots. They join the pass that ends this one
    return_point: int = 0  # with recurrent state: a length that it is likely to come back to, and wants a snapshot at

    @property
    def remaining(self) -> int:
        """How many of its tokens have yet to be computed."""
        return len(self.tokens) - self.state.slot.cached

    @property
    def first_wanted(self) -> int:
        """The first position with wanted logits or outputs. The cache has neither, so it is computed from there on."""
        first = len(self.tokens) - len(self.logits)
        return min(first, self.outputs.positions.start) if self.outputs else first

    def next_chunk(self, count: int) -> Chunk:
        """Its next `count` uncached tokens, with the rows of `logits` and `outputs` that belong to them."""
        start = self.state.slot.cached
        end = start + count
        first_row = len(self.tokens) - len(self.logits)
        logits = self.logits[max(0, start - first_row) : max(0, end - first_row)]
        outputs = self.outputs and self.outputs.between(start, end)
        return Chunk(self.state.slot, self.state.conditioning, self.tokens[:end], start, logits, outputs)
