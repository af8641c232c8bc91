"""Built-in logits processors. Each reads only the history that it is shown, so a rewind or fork needs no notice."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from genloop import arguments
from genloop.arguments import Checked, integer_from, number_that_is
from genloop.arrays import Logits, Tokens
from genloop.errors import InputError

_LARGEST_PENALTY = 1e38  # finite in float32
_DRY_BLOCK = 64  # tokens of each repeat that are compared at once


@dataclass(frozen=True)
class Edit:
    """A change to some tokens' logits: a negative one is multiplied by `factor`, any other divided, and all shifted."""

    tokens: NDArray[np.int64]  # [n], distinct
    shifts: NDArray[np.float32]  # [n]; -inf bans
    factor: float = 1.0

    @staticmethod
    def of(tokens: ArrayLike, shift: float, factor: float = 1.0) -> "Edit":
        distinct = np.unique(np.asarray(tokens, np.int64))
        return Edit(distinct, np.full(len(distinct), shift, np.float32), factor)

    def apply(self, logits: Logits) -> Logits:
        values = logits[self.tokens]
        if self.factor != 1:
            values = np.where(values < 0, values * self.factor, values / self.factor)
        values = np.where(self.shifts == -math.inf, 0, values)  # banning a logit of +inf would otherwise give NaN
        logits[self.tokens] = values + self.shifts
        return logits


class SparseProcessor(ABC):
    """Says what to change without seeing the logits, so the change can be made on whichever device has them."""

    @abstractmethod
    def edit(self, tokens: Tokens, vocab_size: int) -> Edit: ...

    def __call__(self, tokens: Tokens, logits: Logits) -> Logits:
        return self.edit(np.asarray(tokens, np.int64), len(logits)).apply(logits)

    def _require_in_vocabulary(self, token: int, vocab_size: int) -> None:
        if token >= vocab_size:
            raise InputError(
                f"{type(self).__name__} has the token id {token}, outside the vocabulary. "
                f"Ids run from 0 to {vocab_size - 1}."
            )


def _token(value: Any) -> int:
    return arguments.integer("A token id", value, least=0)


class RepetitionPenalty(SparseProcessor):
    """Divides positive logits by `penalty` and multiplies negative ones, for tokens among the last `window`."""

    penalty = Checked(number_that_is("a positive number", lambda value: 0 < value < math.inf))
    window = Checked[int | None](integer_from(1), optional=True)

    @arguments.explains_options
    def __init__(self, penalty: float, window: int | None = None) -> None:
        self.penalty = penalty
        self.window = window

    def __repr__(self) -> str:
        return arguments.as_call(self, self.penalty, window=self.window)

    def edit(self, tokens: Tokens, vocab_size: int) -> Edit:
        recent = tokens if self.window is None else tokens[-self.window :]
        return Edit.of(recent, 0, self.penalty)


class _CountingPenalty(SparseProcessor):
    penalty = Checked(arguments.number)
    start = Checked(integer_from(0))

    @arguments.explains_options
    def __init__(self, penalty: float, start: int = 0) -> None:
        self.penalty = penalty
        self.start = start

    def __repr__(self) -> str:
        return arguments.as_call(self, self.penalty, start=self.start or None)


class PresencePenalty(_CountingPenalty):
    """Subtracts `penalty` once from each token that occurs from position `start` on."""

    def edit(self, tokens: Tokens, vocab_size: int) -> Edit:
        return Edit.of(tokens[self.start :], -self.penalty)


class FrequencyPenalty(_CountingPenalty):
    """Subtracts `penalty` for each time that a token occurs from position `start` on."""

    def edit(self, tokens: Tokens, vocab_size: int) -> Edit:
        seen, counts = np.unique(tokens[self.start :], return_counts=True)
        return Edit(seen, (-self.penalty * counts).astype(np.float32))


class LogitBias(SparseProcessor):
    """Adds a bias to chosen tokens. `-inf` bans one."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        if not isinstance(biases, Mapping):
            raise InputError(f"LogitBias takes a dict from token id to bias, not {type(biases).__name__}.")
        self._tokens = [_token(token) for token in biases]
        self._largest = max(self._tokens, default=0)
        rule = "a finite number or -inf"
        values = [arguments.number("A bias", bias, rule, lambda value: value < math.inf) for bias in biases.values()]
        self._biases = np.array(values, np.float32)
        self._shown = arguments.abridged(dict(zip(self._tokens, values, strict=True)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._shown})"

    def edit(self, tokens: Tokens, vocab_size: int) -> Edit:
        self._require_in_vocabulary(self._largest, vocab_size)
        return Edit(np.array(self._tokens, np.int64), self._biases)


class BanSequences(SparseProcessor):
    """Bans the token that would complete any of these runs of ids."""

    def __init__(self, sequences: Iterable[Iterable[int]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}  # the banned last tokens, by the tokens before them
        self._largest = 0
        for sequence in arguments.items("sequences", sequences, "lists of token ids"):
            ids = [_token(token) for token in arguments.items("A banned sequence", sequence, "token ids")]
            if not ids:
                raise InputError("A banned sequence is empty. Each needs at least one token id.")
            self._endings.setdefault(tuple(ids[:-1]), []).append(ids[-1])
            self._largest = max(self._largest, *ids)
        self._lengths = {len(prefix) for prefix in self._endings}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {sum(map(len, self._endings.values()))} runs of ids>"

    def edit(self, tokens: Tokens, vocab_size: int) -> Edit:
        self._require_in_vocabulary(self._largest, vocab_size)
        banned: list[int] = []
        for length in self._lengths:
            if length <= len(tokens):
                tail = tuple(tokens[len(tokens) - length :].tolist())
                banned += self._endings.get(tail, ())
        return Edit.of(banned, -math.inf)


class NoRepeatNgram(SparseProcessor):
    """Bans each token that would repeat a run of `size` tokens from the history."""

    size = Checked(integer_from(1))

    @arguments.explains_options
    def __init__(self, size: int) -> None:
        self.size = size

    def __repr__(self) -> str:
        return arguments.as_call(self, self.size)

    def edit(self, tokens: Tokens, vocab_size: int) -> Edit:
        if len(tokens) < self.size:
            return Edit.of([], 0)
        ngrams = sliding_window_view(tokens, self.size)  # [count, size]
        tail = ngrams[-1, 1:]  # [size - 1]: the end of the history
        starts_with_tail = (ngrams[:, :-1] == tail).all(axis=1)  # [count]
        return Edit.of(ngrams[starts_with_tail, -1], -math.inf)


def _token_list(name: str, value: Any) -> tuple[int, ...]:
    members = arguments.items(name, value, "token ids")
    return tuple(arguments.integer(f"A token id in {name}", member, least=0) for member in members)


class Dry(SparseProcessor):
    """Penalizes each token that would extend a repeat of n tokens by `multiplier * base ** (n - allowed_length)`.

    A repeat is an end of the history that also occurs earlier in the last `window` tokens. One that is shorter than
    `allowed_length` is free. It cannot reach across one of the `breakers`, and those are never penalized.
    """

    multiplier = Checked(number_that_is("0 or a positive number", lambda value: 0 <= value < math.inf))
    base = Checked(number_that_is("a number of at least 1", lambda value: 1 <= value < math.inf))
    allowed_length = Checked(integer_from(1))
    breakers = Checked(_token_list)
    window = Checked[int | None](integer_from(1), optional=True)

    @arguments.explains_options
    def __init__(
        self,
        multiplier: float = 0.8,
        base: float = 1.75,
        allowed_length: int = 2,
        breakers: Iterable[int] = (),
        window: int | None = None,
    ) -> None:
        self.multiplier = multiplier
        self.base = base
        self.allowed_length = allowed_length
        self.breakers = breakers
        self.window = window

    def __repr__(self) -> str:
        names = ("multiplier", "base", "allowed_length", "breakers", "window")
        return arguments.as_call(self, **{name: getattr(self, name) for name in names})

    def edit(self, tokens: Tokens, vocab_size: int) -> Edit:
        self._require_in_vocabulary(max(self.breakers, default=0), vocab_size)
        backward = tokens[::-1][: self.window]  # [n], the latest first
        is_breaker = np.isin(backward, self.breakers)
        unbroken = int(is_breaker.argmax()) if is_breaker.any() else len(backward)
        if unbroken < self.allowed_length:
            return Edit.of([], 0)
        # Past this exponent the power leaves float32, so a longer repeat need not be measured.
        max_exponent = int(math.log(_LARGEST_PENALTY, self.base)) if self.base > 1 else 0
        ends = np.flatnonzero((backward[1:] == backward[0]) & ~is_breaker[:-1]) + 1  # of the earlier occurrences
        lengths = _repeat_lengths(backward, ends, min(unbroken, self.allowed_length + max_exponent))
        counts = lengths >= self.allowed_length
        followers, which = np.unique(backward[ends[counts] - 1], return_inverse=True)
        longest = np.zeros(len(followers), np.intp)
        np.maximum.at(longest, which, lengths[counts])
        penalties = min(self.multiplier, _LARGEST_PENALTY) * self.base ** (longest - self.allowed_length)
        return Edit(followers, -np.minimum(penalties, _LARGEST_PENALTY).astype(np.float32))


def _repeat_lengths(tokens: Tokens, offsets: NDArray[np.intp], limit: int) -> NDArray[np.intp]:
    """For each of the offsets, how many tokens from there on equal the first ones, up to `limit`."""
    padded = np.concatenate([tokens, np.full(_DRY_BLOCK, -1)], dtype=np.int32)
    blocks = sliding_window_view(padded, _DRY_BLOCK)  # [tokens + 1, block]
    lengths = np.full(len(offsets), limit)
    going = np.arange(len(offsets))  # those that are equal so far
    for depth in range(0, limit, _DRY_BLOCK):
        differs = blocks[offsets[going] + depth] != blocks[depth]  # [going, block]
        first = differs.argmax(axis=1)
        has_ended = (first > 0) | differs[:, 0]
        lengths[going[has_ended]] = np.minimum(depth + first[has_ended], limit)
        going = going[~has_ended]
        if not going.size:
            break
    return lengths
