"""The usual questions about logits. Each builds requests and hands them to `Context.evaluate`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.arrays import Logits
from genloop.core.context import Context
from genloop.core.logits_request import LogitsRequest
from genloop.core.outputs import KeptOutputs
from genloop.core.state import SequenceState
from genloop.core.tree_reader import TreeReader
from genloop.core.trees import Tree
from genloop.executor.outputs import Outputs
from genloop.runtime.device import Rows

Prefill = tuple[SequenceState, int]  # a sequence whose prompt is being read, and how many more of its tokens to cache


def next_logits(context: Context, state: SequenceState) -> Rows:
    """[vocab]: the read-only row after the last token. The state keeps it, and its next step may overwrite it."""
    if state.catch_up:
        state.catch_up()
    if state.kept_logits is None or state.kept_logits[0] != state.length:
        context.require_tokens(state)
        if state.kept_tree is not None and (row := state.known_logits()) is not None:
            state.kept_logits = (state.length, row)
            return row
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
    if _kept_output(state, name) is None:
        _step_with_outputs(context, state, (*state.watched_outputs, name))
    return np.array(_kept_output(state, name))


def last_outputs(context: Context, state: SequenceState, names: Sequence[str], count: int) -> dict[str, NDArray[Any]]:
    """By name, [count, ...]: those outputs at each of the last tokens. Only the last token gets logits."""
    return _logits_with_outputs(context, state, tuple(names), count)[1]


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
    context: Context,
    states: Sequence[SequenceState],
    drafts: Sequence[list[int] | Tree],
    prefills: Sequence[Prefill] = (),
    outputs: Sequence[tuple[str, ...]] = (),
) -> list[Rows]:
    """For each state, [1 + draft, vocab]: the rows after its last token and after each token of its chain or tree.

    The drafts are not appended, but stay in the cache, so appending their tokens one by one costs nothing. The
    `prefills` share the same passes. So do a state's watched outputs, and those that `outputs` names for it: they are
    left in its `kept_outputs`, with the same rows as the logits.
    """
    prefill_requests = []
    for state, count in prefills:
        if state.uncached:
            prompt = state.history()
            no_rows = context.device.new_rows(0, context.vocab_size)
            part = prompt[: state.slot.cached + count]
            prefill_requests.append(LogitsRequest(state, part, no_rows, whole_prompt=prompt))
    requests = prefill_requests
    results: list[Rows | TreeReader] = []
    for state, draft, names in zip(states, drafts, outputs or [()] * len(states), strict=True):
        if isinstance(draft, Tree) and draft:
            wanted = _draft_outputs(context, state, names, state.length + 1)
            results.append(TreeReader(context, state, draft, tuple(dict.fromkeys(wanted.names if wanted else ()))))
        else:
            results.append(context.device.new_rows(len(draft) + 1, context.vocab_size))
            requests += _chain_requests(context, state, draft if isinstance(draft, list) else [], names, results[-1])
    rounds = itertools.zip_longest(*(reader.requests() for reader in results if isinstance(reader, TreeReader)))
    _evaluate(context, [*requests, *next(rounds, ())])
    for further in rounds:
        context.evaluate(list(filter(None, further)))
    for request in requests:
        if request.outputs:
            _keep_outputs(request.state, request.outputs.arrays, len(request.tokens))
    return [result.finish() if isinstance(result, TreeReader) else result for result in results]


def _chain_requests(
    context: Context, state: SequenceState, draft: list[int], names: tuple[str, ...], rows: Rows
) -> list[LogitsRequest]:
    if draft:
        state.write_ahead(np.array(draft, np.int64))
    end = state.length + len(draft)
    if (names or state.watched_outputs) and (wanted := _draft_outputs(context, state, names, end)):
        return [LogitsRequest(state, state.ids[:end], rows, wanted)]
    return _requests_for(context, state, rows, end)


def _draft_outputs(context: Context, state: SequenceState, names: tuple[str, ...], end: int) -> Outputs | None:
    """What a pass over the tokens up to `end` is to give. A watched output that would need more passes is left out."""
    watched = tuple(filter(context.io.has_token_rows, state.watched_outputs))
    is_known = end == state.length and all(_kept_output(state, name) is not None for name in watched)
    return Outputs((*watched, *names), range(state.length - 1, end)) if names or (watched and not is_known) else None


def _requests_for(context: Context, state: SequenceState, rows: Rows, end: int) -> list[LogitsRequest]:
    """What is needed to fill `rows` for the tokens before `end`. A first row that the state has kept is copied in."""
    first = end - len(rows) + 1  # the length of the sequence that the first row follows
    kept = state.kept_logits  # read once, since another thread may close the model
    known = kept[1] if kept is not None and kept[0] == first else None
    if known is None and first == state.length:
        known = state.known_logits()
    if known is not None:
        with context.device.scope():
            rows[0] = known
            rows = rows[1:]
    return [LogitsRequest(state, state.ids[:end], rows)] if len(rows) else []


def _evaluate(context: Context, requests: list[LogitsRequest]) -> None:
    if requests:
        context.evaluate(requests)


def _step_with_outputs(context: Context, state: SequenceState, names: tuple[str, ...]) -> Rows:
    row, arrays = _logits_with_outputs(context, state, names, 1)
    _keep_outputs(state, arrays, state.length)
    return row


def _logits_with_outputs(
    context: Context, state: SequenceState, names: tuple[str, ...], count: int
) -> tuple[Rows, dict[str, NDArray[Any]]]:
    """The next token's logits, which the state keeps, and those outputs at its last `count` tokens."""
    outputs = Outputs(names, range(state.length - count, state.length))
    rows = context.device.new_rows(1, context.vocab_size)
    context.evaluate([LogitsRequest(state, state.history(), rows, outputs)])
    row = context.device.frozen(rows[0])
    state.kept_logits = (state.length, row)
    return row, outputs.arrays


def _keep_outputs(state: SequenceState, arrays: dict[str, NDArray[Any]], end: int) -> None:
    """`arrays` has rows for the last token, and for what is written ahead up to `end`."""
    draft = Tree.chain(state.ids[state.length : end].tolist())
    state.kept_outputs = KeptOutputs(state.length, arrays, draft, state.conditioning)


def _kept_output(state: SequenceState, name: str) -> NDArray[Any] | None:
    kept = state.kept_outputs
    return None if kept is None else kept.at_end(name, state.history(), state.conditioning)
