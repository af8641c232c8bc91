"""Built-in logits processors. Each reads only the history that it is shown, so a rewind or fork needs no notice."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from genloop import arguments
from genloop.errors import InputError
from genloop.sampling.sampler import Logits, Tokens


def _token(value: object) -> int:
    return arguments.integer("A token id", value, least=0)


def _require_in_vocabulary(processor: object, token: int, logits: Logits) -> None:
    if token >= len(logits):
        raise InputError(
            f"{type(processor).__name__} has the token id {token}, outside the vocabulary. "
            f"Ids run from 0 to {len(logits) - 1}."
        )


class RepetitionPenalty:
    """Divides positive logits by `penalty` and multiplies negative ones, for tokens among the last `window`."""

    @arguments.explains_options
    def __init__(self, penalty: float, window: int | None = None) -> None:
        self.penalty = arguments.number("penalty", penalty, "a positive number", lambda value: 0 < value < math.inf)
        self.window = None if window is None else arguments.integer("window", window, least=1)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        seen = np.asarray(tokens, np.int64)[-(self.window or 0) :]
        values = logits[seen]
        logits[seen] = np.where(values < 0, values * self.penalty, values / self.penalty)
        return logits


class _CountingPenalty:
    @arguments.explains_options
    def __init__(self, penalty: float, start: int = 0) -> None:
        self.penalty = arguments.number("penalty", penalty)
        self.start = arguments.integer("start", start, least=0)


class PresencePenalty(_CountingPenalty):
    """Subtracts `penalty` once from each token that occurs from position `start` on."""

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        logits[np.asarray(tokens, np.int64)[self.start :]] -= self.penalty
        return logits


class FrequencyPenalty(_CountingPenalty):
    """Subtracts `penalty` for each time that a token occurs from position `start` on."""

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        seen, counts = np.unique(np.asarray(tokens, np.int64)[self.start :], return_counts=True)
        logits[seen] -= self.penalty * counts
        return logits


class LogitBias:
    """Adds a bias to chosen tokens. `-inf` bans one."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        if not isinstance(biases, Mapping):
            raise InputError(f"LogitBias takes a dict from token id to bias, not {type(biases).__name__}.")
        self._tokens = [_token(token) for token in biases]
        self._largest = max(self._tokens, default=0)
        rule = "a finite number or -inf"
        values = [arguments.number("A bias", bias, rule, lambda value: value < math.inf) for bias in biases.values()]
        self._biases = np.array(values)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        _require_in_vocabulary(self, self._largest, logits)
        logits[self._tokens] += self._biases
        return logits


class BanSequences:
    """Bans the token that would complete any of these runs of ids."""

    def __init__(self, sequences: Iterable[Iterable[int]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        self._largest = 0
        for sequence in arguments.items("sequences", sequences, "lists of token ids"):
            ids = [_token(token) for token in arguments.items("A banned sequence", sequence, "token ids")]
            if not ids:
                raise InputError("A banned sequence is empty. Each needs at least one token id.")
            self._endings.setdefault(tuple(ids[:-1]), []).append(ids[-1])
            self._largest = max(self._largest, *ids)
        self._lengths = {len(prefix) for prefix in self._endings}

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        _require_in_vocabulary(self, self._largest, logits)
        for length in self._lengths:
            if length <= len(tokens):
                logits[self._endings.get(tuple(map(int, tokens[len(tokens) - length :])), [])] = -math.inf
        return logits


class NoRepeatNgram:
    """Bans each token that would repeat a run of `size` tokens from the history."""

    @arguments.explains_options
    def __init__(self, size: int) -> None:
        self.size = arguments.integer("size", size, least=1)

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        if len(tokens) >= self.size:
            grams = sliding_window_view(np.asarray(tokens), self.size)
            logits[grams[(grams[:, :-1] == grams[-1, 1:]).all(axis=1), -1]] = -math.inf
        return logits
