"""Logits for several sequences at once, and ahead of their ends."""

import itertools
from collections.abc import Sequence

import numpy as np

from genloop.core.state import CachedSequence
from genloop.executor.passes import Read
from genloop.runtime.device import Rows


def read_logits(sequences: Sequence[CachedSequence], counts: list[int], others: Sequence[Read] = ()) -> Rows:
    """For each of a model's distinct sequences, `count` rows from its last token on, computed together, in order.

    The rows after the first are for tokens that have been written ahead.
    """
    context = sequences[0]._context
    result = context.device.new_rows(sum(counts), context.vocab_size)
    reads = list(others)
    start = 0
    for sequence, count in zip(sequences, counts, strict=True):
        reads += sequence._reads_for(result[start : start + count], len(sequence) + count - 1)
        start += count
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
    for sequence, draft in zip(sequences, drafts, strict=True):
        if draft:
            sequence._write_ahead(np.array(draft, np.int64))
    counts = [len(draft) + 1 for draft in drafts]
    rows = read_logits(sequences, counts, others)
    return [rows[end - count : end] for count, end in zip(counts, itertools.accumulate(counts), strict=True)]
