"""One run of the decoder, as plain data. A decode step, a prompt's chunk, a draft and a batch are all a `Pass`."""

from dataclasses import dataclass

from genloop.arrays import Tokens
from genloop.executor.conditioning import Conditioning, ImageSpan
from genloop.executor.outputs import Outputs
from genloop.kv.cache import Slot
from genloop.runtime.device import Rows

PASS_TOKENS = 256  # a pass's budget of tokens: it bounds scratch memory, and the wait after Ctrl-C
# The budget where only a sequence's first pass can have several tokens. A longer pass can hang an integrated GPU.
FIRST_PASS_TOKENS = 2048


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a pass: the tokens `history[start:]`, whose positions are their indices in `history`."""

    slot: Slot  # where their keys and values go. It holds the positions before `start`
    conditioning: Conditioning
    history: Tokens  # the sequence's tokens, up to the chunk's end
    start: int
    # Where the result goes: float32 [k, vocab] for the chunk's last k tokens, with k = 0 if no logits are wanted.
    # None, for a pass of a single token, borrows a buffer: the executor sets a read-only [1, vocab] of its own.
    logits: Rows
    outputs: Outputs | None = None  # extra outputs at some of its positions, which the pass fills
    # In a tree: whether it branches off the chunk before it, which has the same tokens up to `start`. The pass also
    # writes those into this chunk's slot, from that slot's `cached` on.
    is_branch: bool = False

    @property
    def tokens(self) -> Tokens:
        return self.history[self.start :]

    @property
    def end(self) -> int:
        return len(self.history)

    @property
    def count(self) -> int:
        return len(self.history) - self.start

    @property
    def images(self) -> list[tuple[ImageSpan, range]]:
        return images_between(self.conditioning, self.start, self.end)


@dataclass(slots=True)
class Pass:
    """Its chunks are in one cache, and have the same adapter, encoder output and extra inputs."""

    chunks: list[Chunk]
    max_positions: int  # how many positions its rotary tables have. Padding must stay within them too
    long_rope: bool = False  # whether it takes a long rope's long tables


def images_between(conditioning: Conditioning, start: int, end: int) -> list[tuple[ImageSpan, range]]:
    """Each image that has positions in that range, with the rows of its features that stand there."""
    found = []
    for image in conditioning.images:
        if image.positions[-1] < start:
            continue
        rows = range(*image.positions.searchsorted((start, end)))
        if rows:
            found.append((image, rows))
    return found
