"""Logits for several sequences at once, and ahead of their ends."""

import itertools
from collections.abc import Sequence

import numpy as np

from genloop.core.chunks import Read
from genloop.core.given import Piece
from genloop.core.sequence import CachedSequence
from genloop.runtime.device import Rows


def read_logits(sequences: Sequence[CachedSequence], counts: list[int], others: Sequence[Read] = ()) -> Rows:
    """The rows after the last `count` tokens of each of a model's distinct sequences, computed together, in order."""
    context = sequences[0]._context
    result = rest = context.device.new_rows(sum(counts), context.vocab_size)
    reads = list(others)
    for sequence, count in zip(sequences, counts, strict=True):
        rows, rest = rest[:count], rest[count:]
        reads += sequence._reads_for(rows)
    if reads:
        context.evaluate(reads)
    return result


def read_ahead(
    sequences: Sequence[CachedSequence], drafts: list[list[int]], prefills: Sequence[tuple[CachedSequence, int]] = ()
) -> list[Rows]:
    """For each sequence, the rows after its last token and after each token of its draft.

    The drafts are not appended, but stay in the cache, so appending their tokens one by one costs nothing. In the
    same pass, each sequence of `prefills` caches that many more of its tokens.
    """
    others = []
    for sequence, count in prefills:
        context, slot = sequence._context, sequence._slot
        if sequence._uncached:
            whole, nothing = sequence._history(), context.device.new_rows(0, context.vocab_size)
            others.append(Read(slot, whole[: slot.cached + count], nothing, whole=whole))
    if not sequences:
        if others:
            context.evaluate(others)
        return []
    lengths, counts = list(map(len, sequences)), [len(draft) + 1 for draft in drafts]
    try:
        for sequence, draft in zip(sequences, drafts, strict=True):
            sequence._extend(Piece(np.array(draft, np.int64)))
        rows = read_logits(sequences, counts, others)
    finally:
        for sequence, length in zip(sequences, lengths, strict=True):
            sequence._length = length
    return [rows[end - count : end] for count, end in zip(counts, itertools.accumulate(counts), strict=True)]
