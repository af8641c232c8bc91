"""The built-in drafters. A new one is a class with `propose(tokens, limit)`, listed in genloop/__init__.py.

Each follows the history that it is shown, so a rewind or fork needs no notice. decoding/run.py checks the drafts.
"""

import threading

import numpy as np
from numpy.typing import ArrayLike

from genloop import arguments
from genloop.arrays import Tokens, shared_length
from genloop.core.content import checked_content
from genloop.core.context import Context
from genloop.core.logits import next_logits
from genloop.core.state import SequenceState
from genloop.errors import InputError
from genloop.executor.conditioning import UNCONDITIONED
from genloop.model import Model, parts_of


class PromptLookup:
    """Proposes what followed the last tokens where they occurred before. It suits editing, quoting and code."""

    _CANDIDATES = 16  # the latest occurrences of the last two tokens
    _LONGEST_MATCH = 16

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._seen = np.empty(0, np.int64)  # the same, for comparing quickly
        self._followers: dict[tuple[int, int], list[int]] = {}  # two tokens -> the positions just after them
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return arguments.as_call(self)

    def __copy__(self) -> "PromptLookup":
        return type(self)()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def propose(self, tokens: ArrayLike, limit: int) -> list[int]:
        with self._lock:
            self._follow(np.array(tokens, np.int64))
            history = self._tokens
            starts = self._followers.get((history[-2], history[-1]), []) if len(history) > 2 else []
            matches = [(self._match(start), start) for start in starts[-self._CANDIDATES :]]
            matched, start = max(matches, default=(0, 0))  # the longest, and of those the latest
            # A short match is often chance, so it earns a short draft. A draft may run on into itself, as a cycle does.
            period = len(history) - start
            return [history[start + offset % period] for offset in range(min(limit, 2 * matched - 2))]

    def _match(self, start: int) -> int:
        """How many tokens before `start` equal the history's last ones."""
        longest = min(start, self._LONGEST_MATCH)
        return shared_length(self._tokens[start - longest : start][::-1], self._tokens[-longest:][::-1])

    def _follow(self, tokens: Tokens) -> None:
        """Updates the index to these tokens, from where they differ from the last ones."""
        history = self._tokens
        shared = shared_length(self._seen, tokens)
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
        self._parts = parts_of(model)
        # An encoder-decoder has to wait for the source of the sequence that it drafts for.
        conditioning = UNCONDITIONED if "encoder" in model.stages else self._parts.conditioning_builder.make()
        self._state = self._parts.context.new_state(conditioning)
        self._vocab_size = model.vocab_size  # the two models may pad their vocabularies differently
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return arguments.as_call(self, self.model)

    def __copy__(self) -> "DraftModel":
        return type(self)(self.model)

    def start_run(self, context: Context, state: SequenceState) -> None:
        """Checks the target's vocabulary, and takes over its source if this is an encoder-decoder."""
        ours = self._parts.tokenizer
        theirs = context.tokenizer
        if ours.fingerprint != theirs.fingerprint:
            raise InputError(
                f"The draft model's vocabulary ({ours.backend.get_vocab_size()} tokens) is not the model's "
                f"({theirs.backend.get_vocab_size()} tokens). Draft with a model of the same family, or PromptLookup()."
            )
        self._vocab_size = min(self._vocab_size, context.vocab_size)
        if "encoder" in self.model.stages:
            encoded = state.conditioning.encoder_output
            with self._lock:
                conditioning = self._parts.conditioning_builder.make(source=encoded.source if encoded else None)
                self._state = self._parts.context.new_state(conditioning)

    def propose(self, tokens: ArrayLike, limit: int) -> list[int]:
        history = np.asarray(tokens, np.int64)
        limit = min(limit, self.model.context_length - len(history))
        if limit <= 0 or not len(history) or history.max() >= self.model.vocab_size:
            return []
        context = self._parts.context
        with self._lock:
            state = self._state
            shared = shared_length(state.history(), history)
            state.truncate(shared)
            state.extend(checked_content(context, state, history[shared:]))
            draft = []
            for _ in range(limit):
                logits = context.device.to_host(next_logits(context, state), copy=False)
                token = int(logits[: self._vocab_size].argmax())
                state.append(token)
                draft.append(token)
                if token in self.model.eos_ids:
                    break
            return draft
