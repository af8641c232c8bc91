"""Built-in drafters. Each follows the history that it is shown, so a rewind or fork needs no notice."""

import threading

import numpy as np
from numpy.typing import ArrayLike, NDArray

from genloop.arrays import shared_length
from genloop.core.state import CachedSequence
from genloop.errors import InputError
from genloop.executor.conditioning import NOTHING
from genloop.model import Model


class PromptLookup:
    """Proposes what followed the last tokens where they occurred before. It suits editing, quoting and code."""

    _CANDIDATES = 16  # the latest occurrences of the last two tokens
    _LONGEST_MATCH = 16

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._seen = np.empty(0, np.int64)  # the same, for comparing quickly
        self._followers: dict[tuple[int, int], list[int]] = {}  # two tokens -> the positions just after them
        self._lock = threading.Lock()

    def __copy__(self) -> "PromptLookup":
        return type(self)()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def propose(self, tokens: ArrayLike, limit: int) -> list[int]:
        with self._lock:
            self._follow(np.array(tokens, np.int64))
            history = self._tokens
            starts = self._followers.get((history[-2], history[-1]), []) if len(history) > 2 else []
            matched, start = max(((self._match(at), at) for at in starts[-self._CANDIDATES :]), default=(0, 0))
            # A short match is often chance, so it earns a short draft. A draft may run on into itself, as a cycle does.
            period = len(history) - start
            return [history[start + offset % period] for offset in range(min(limit, 2 * matched - 2))]

    def _match(self, start: int) -> int:
        """How many tokens before `start` equal the history's last ones."""
        longest = min(start, self._LONGEST_MATCH)
        return shared_length(self._tokens[start - longest : start][::-1], self._tokens[-longest:][::-1])

    def _follow(self, tokens: NDArray[np.int64]) -> None:
        history, shared = self._tokens, shared_length(self._seen, tokens)
        self._seen = self._seen[:0]  # so that after an interrupt the next call starts over
        if not shared:
            history.clear()
            self._followers.clear()
        while len(history) > shared:
            history.pop()
            if len(history) >= 2:
                self._followers[history[-2], history[-1]].pop()
        for token in tokens[shared:].tolist():
            if len(history) >= 2:
                self._followers.setdefault((history[-2], history[-1]), []).append(len(history))
            history.append(token)
        self._seen = tokens


class DraftModel:
    """Proposes a smaller model's greedy continuation. It must have the same tokenizer."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(f"DraftModel takes a model from genloop.load(), not {type(model).__name__}.")
        self.model = model
        # An encoder-decoder's sequence has to wait for the source of the one that it drafts for.
        self._sequence = model._empty(NOTHING) if "encoder" in model.stages else model.sequence()
        self._vocab_size = model.vocab_size  # the two models may pad their vocabularies differently
        self._lock = threading.Lock()

    def __copy__(self) -> "DraftModel":
        return type(self)(self.model)

    def check_target(self, sequence: CachedSequence) -> None:
        ours, theirs = self.model._tokenizer, sequence._tokenizer
        if ours.fingerprint != theirs.fingerprint:
            raise InputError(
                f"The draft model's vocabulary ({ours.backend.get_vocab_size()} tokens) is not the model's "
                f"({theirs.backend.get_vocab_size()} tokens). Draft with a model of the same family, or PromptLookup()."
            )
        self._vocab_size = min(self._vocab_size, sequence._context.vocab_size)
        if "encoder" in self.model.stages:
            encoded = sequence._slot.given.encoded
            with self._lock:
                self._sequence = self.model.sequence(source=encoded and encoded.source)

    def propose(self, tokens: ArrayLike, limit: int) -> list[int]:
        history = np.asarray(tokens, np.int64)
        limit = min(limit, self.model.context_length - len(history))
        if limit <= 0 or not len(history) or history.max() >= self.model.vocab_size:
            return []
        with self._lock:
            sequence, shared = self._sequence, shared_length(self._sequence._history(), history)
            sequence.rewind(to=shared)
            sequence.append(history[shared:])
            for _ in range(limit):
                sequence.append(int(sequence.logits()[: self._vocab_size].argmax()))
                if sequence._history()[-1] in self.model.eos_ids:
                    break
            draft: list[int] = sequence._history()[len(history) :].tolist()
            return draft
