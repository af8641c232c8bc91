"""`PromptLookup`: copies from the history, with no confidence and no memory."""

import threading

import numpy as np
from numpy.typing import ArrayLike

from genloop import arguments
from genloop.arrays import Tokens, shared_length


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
