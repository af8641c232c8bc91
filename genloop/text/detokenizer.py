"""Decodes a token at a time, without emitting half a character or losing a space."""

import copy
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from genloop.prefix import shared_length
from genloop.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 6  # more than the bytes of one character


class Detokenizer:
    """A token's text depends on what precedes it, so each is decoded behind a few earlier ones."""

    def __init__(self, tokenizer: Tokenizer, history: Sequence[int] | NDArray[np.int64]) -> None:
        self._tokenizer = tokenizer
        visible = (int(token) for token in history[::-1] if token not in tokenizer.control)
        context = list(itertools.islice(visible, _CONTEXT_TOKENS))[::-1]
        # A window that starts inside a character can garble all the byte tokens behind it.
        starts = (i for i in range(len(context)) if not tokenizer.decode(context[i:]).startswith(_REPLACEMENT))
        self._context = context[next(starts, 0) :]
        self._pending: list[int] = []
        self._shown = tokenizer.decode(self._context)

    def copy(self) -> "Detokenizer":
        twin = copy.copy(self)
        twin._pending = list(self._pending)
        return twin

    @property
    def settled(self) -> bool:
        """Whether all the text of the tokens so far has been given out."""
        return not self._pending

    def push(self, token: int) -> str:
        """The text that `token` completes."""
        if token in self._tokenizer.control:
            return ""
        self._pending.append(token)
        text = self._tokenizer.decode(self._context + self._pending)
        if text.endswith(_REPLACEMENT):
            return self._beyond_shown(text.rstrip(_REPLACEMENT))
        new = self._beyond_shown(text)
        window = self._pending if self._tokenizer.decode(self._pending)[:1] not in ("", _REPLACEMENT) else None
        self._context, self._pending = window or self._context + self._pending, []
        self._shown = self._tokenizer.decode(self._context)
        return new

    def flush(self) -> str:
        """What was held back, with U+FFFD for a character that never ended."""
        return self._beyond_shown(self._tokenizer.decode(self._context + self._pending))

    def _beyond_shown(self, text: str) -> str:
        new = text[shared_length(self._shown, text) :]
        if new:
            self._shown = text
        return new
