"""The log-probabilities of given continuations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from genloop.arrays import Logits, Tokens
from genloop.core.context import Context
from genloop.core.logits import batch_logits, logits_before, next_logits
from genloop.core.logits_request import LogitsRequest
from genloop.core.state import CheckedContent, SequenceState
from genloop.executor.passes import PASS_TOKENS
from genloop.sampling.sampler import logprob

_BATCH_TOKENS = 2048  # of the contexts that are cached at one time
_BATCH_SEQUENCES = 16


@dataclass(frozen=True, eq=False)
class Score:
    logprobs: NDArray[np.float32]  # one for each token of the continuation
    is_greedy: bool  # whether each of them is the likeliest token

    def __repr__(self) -> str:
        status = "greedy" if self.is_greedy else "not greedy"
        return f"<Score of {len(self.logprobs)} tokens: {self.logprobs.sum():.2f} in all, {status}>"


class Continuation:
    """One that is being scored. It has a log-probability for each of its first `len(logprobs)` tokens."""

    def __init__(self, content: CheckedContent) -> None:
        self.content = content
        self._logprobs: list[float] = []
        self._is_greedy = True

    @property
    def scored(self) -> int:
        return len(self._logprobs)

    @property
    def unscored(self) -> Tokens:
        return self.content.ids[self.scored :]

    def take(self, rows: Logits) -> None:
        """`rows` is [n, vocab], for its next n tokens."""
        for row, token in zip(rows, self.unscored, strict=False):
            self._logprobs.append(logprob(row, token))
            self._is_greedy &= bool(row.argmax() == token)

    def result(self) -> Score:
        return Score(np.array(self._logprobs, np.float32), self._is_greedy)


# A context, its continuations, and whether the context is to be closed afterwards.
Question = tuple[SequenceState, Sequence[Continuation], bool]


def score_questions(context: Context, questions: Iterable[Question]) -> None:
    """Each context is computed once, and only a few are cached at a time."""
    batch: list[Question] = []
    for question in questions:
        batch.append(question)
        if len(batch) == _BATCH_SEQUENCES or sum(state.length for state, _, _ in batch) >= _BATCH_TOKENS:
            _score_batch(context, batch)
            batch = []
    if batch:
        _score_batch(context, batch)


def _score_batch(context: Context, questions: list[Question]) -> None:
    first_rows = batch_logits(context, [state for state, _, _ in questions])
    readers: dict[Continuation, SequenceState] = {}
    for (state, continuations, _), row in zip(questions, first_rows, strict=True):
        for continuation in continuations:
            continuation.take(row[None])
            if len(continuation.unscored):
                readers[continuation] = context.fork(state)
                readers[continuation].extend(continuation.content)
            while len(readers) == _BATCH_SEQUENCES:
                _read_on(context, readers)
    while readers:
        _read_on(context, readers)
    for state, _, is_temporary in questions:
        if is_temporary:
            context.close(state)


def _read_on(context: Context, readers: dict[Continuation, SequenceState]) -> None:
    """Scores one pass's worth of tokens, since all the rows at once can be gigabytes. Finished readers are closed."""
    requests = {}
    room = PASS_TOKENS
    for continuation, reader in readers.items():
        count = min(len(continuation.unscored), room)
        if count:
            end = reader.length - len(continuation.unscored) + count - 1
            rows = context.device.new_rows(count, context.vocab_size)
            requests[continuation] = LogitsRequest(reader, reader.ids[:end], rows)
            room -= count
    context.evaluate(list(requests.values()))
    for continuation, request in requests.items():
        continuation.take(context.device.to_host(request.logits, copy=False))
        if not len(continuation.unscored):
            context.close(readers.pop(continuation))


def score(context: Context, state: SequenceState, content: CheckedContent) -> NDArray[np.float32]:
    """[tokens]. The state keeps its tokens."""
    ids = content.ids
    start = state.length
    state.require_room(len(ids))
    if not len(ids):
        return np.empty(0, np.float32)
    scores = [logprob(context.device.to_host(next_logits(context, state), copy=False), ids[0])]
    # Images and extra inputs cannot be written ahead, so such content is appended to a fork.
    reader = context.fork(state) if content.images or content.token_inputs else state
    try:
        if reader is state:
            state.write_ahead(ids)
        else:
            reader.extend(content)
        for offset in range(1, len(ids), PASS_TOKENS):  # piecewise, since all the rows at once can be gigabytes
            targets = ids[offset : offset + PASS_TOKENS]
            rows = logits_before(context, reader, start + offset - 1 + len(targets), len(targets))
            scores += map(logprob, rows, targets)
    finally:
        state.slot.cached = min(state.slot.cached, start)
    return np.array(scores, np.float32)
