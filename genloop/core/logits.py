"""The usual questions about logits. Each builds requests and hands them to `Context.evaluate`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.arrays import Logits
from genloop.core.context import Context
from genloop.core.logits_request import LogitsRequest
from genloop.core.state import SequenceState
from genloop.runtime.device import Rows

Prefill = tuple[SequenceState, int]  # a sequence whose prompt is being read, and how many more of its tokens to cache


def next_logits(context: Context, state: SequenceState) -> Rows:
    """[vocab]: the read-only row after the last token. The state keeps it, and its next step may overwrite it."""
    if state.catch_up:
        state.catch_up()
    if state.kept_logits is None or state.kept_logits[0] != state.length:
        context.require_tokens(state)
        state.kept_logits = None  # its row may be the buffer that this pass writes
        if state.watched_outputs:
            return _step_with_outputs(context, state, state.watched_outputs)
        request = LogitsRequest(state, state.ids[: state.length])
        context.evaluate([request])
        state.kept_logits = (state.length, request.logits[0])
    return state.kept_logits[1]


def last_logits(context: Context, state: SequenceState, count: int) -> Logits:
    """[count, vocab]: a row after each of the last tokens."""
    rows = context.device.new_rows(count, context.vocab_size)
    _evaluate(context, _requests_for(context, state, rows, state.length))
    return context.device.to_host(rows, copy=False)


def logits_before(context: Context, state: SequenceState, end: int, count: int) -> Logits:
    """[count, vocab]: a row after each of the last tokens before `end`, which may lie in what was written ahead."""
    rows = context.device.new_rows(count, context.vocab_size)
    context.evaluate([LogitsRequest(state, state.ids[:end], rows)])
    return context.device.to_host(rows, copy=False)


def extra_output(context: Context, state: SequenceState, name: str) -> NDArray[Any]:
    """That output at the last token. Unless the state watches it, this costs a step."""
    known = state.kept_outputs
    if known is None or known[0] != state.length or name not in known[1]:
        _step_with_outputs(context, state, (*state.watched_outputs, name))
    assert state.kept_outputs is not None
    return np.array(state.kept_outputs[1][name])


def batch_logits(context: Context, states: Sequence[SequenceState], count: int = 1) -> Logits:
    """[states * count, vocab]: a row after each one's last tokens, computed together. The states are distinct."""
    rows = context.device.new_rows(len(states) * count, context.vocab_size)
    requests = []
    for index, state in enumerate(states):
        requests += _requests_for(context, state, rows[index * count : (index + 1) * count], state.length)
    _evaluate(context, requests)
    return context.device.to_host(rows, copy=False)


def shared_fork(context: Context, state: SequenceState) -> SequenceState:
    """A fork that never repeats its origin's work: if need be, the prompt is read now."""
    if context.forks_would_repeat_work(state):
        next_logits(context, state)
    return context.fork(state)


def draft_logits(
    context: Context, states: Sequence[SequenceState], drafts: list[list[int]], prefills: Sequence[Prefill] = ()
) -> list[Rows]:
    """For each state, [1 + draft, vocab]: the rows after its last token and after each token of its draft.

    The drafts are not appended, but stay in the cache, so appending their tokens one by one costs nothing. The
    `prefills` share the same passes.
    """
    prefill_requests = []
    for state, count in prefills:
        if state.uncached:
            prompt = state.history()
            no_rows = context.device.new_rows(0, context.vocab_size)
            part = prompt[: state.slot.cached + count]
            prefill_requests.append(LogitsRequest(state, part, no_rows, whole_prompt=prompt))
    for state, draft in zip(states, drafts, strict=True):
        if draft:
            state.write_ahead(np.array(draft, np.int64))
    counts = [len(draft) + 1 for draft in drafts]
    rows = _rows_from_ends(context, states, counts, prefill_requests)
    return [rows[end - count : end] for count, end in zip(counts, itertools.accumulate(counts), strict=True)]


def _rows_from_ends(
    context: Context, states: Sequence[SequenceState], counts: list[int], others: list[LogitsRequest]
) -> Rows:
    """[sum(counts), vocab]. For each state, the row after its last token, and then those for what is written ahead."""
    rows = context.device.new_rows(sum(counts), context.vocab_size)
    requests = list(others)
    first = 0
    for state, count in zip(states, counts, strict=True):
        requests += _requests_for(context, state, rows[first : first + count], state.length + count - 1)
        first += count
    _evaluate(context, requests)
    return rows


def _requests_for(context: Context, state: SequenceState, rows: Rows, end: int) -> list[LogitsRequest]:
    """What is needed to fill `rows` for the tokens before `end`. A first row that the state has kept is copied in."""
    kept = state.kept_logits  # read once, since another thread may close the model
    if kept is not None and kept[0] == end - len(rows) + 1:
        with context.device.scope():
            rows[0] = kept[1]
            rows = rows[1:]
    return [LogitsRequest(state, state.ids[:end], rows)] if len(rows) else []


def _evaluate(context: Context, requests: list[LogitsRequest]) -> None:
    if requests:
        context.evaluate(requests)


def _step_with_outputs(context: Context, state: SequenceState, names: tuple[str, ...]) -> Rows:
    outputs = dict.fromkeys(names)
    rows = context.device.new_rows(1, context.vocab_size)
    context.evaluate([LogitsRequest(state, state.history(), rows, outputs)])
    row = context.device.frozen(rows[0])
    state.kept_logits = (state.length, row)
    state.kept_outputs = (state.length, outputs)
    return row
