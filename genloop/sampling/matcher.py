"""How far a constraint has got, for one run of tokens."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from genloop.errors import InputError
from genloop.sampling.vocabulary import Vocabulary, vocabulary_of

__all__ = ["Matcher", "Vocabulary", "vocabulary_of"]


class Matcher:
    """Where a tokenizer puts a space before the text, that space is no part of the value.

    Then there is a second state, for the grammar behind a space, and the first token decides which one goes on.
    """

    def __init__(self, vocabulary: Vocabulary, bare: LLMatcher, spaced: LLMatcher | None = None) -> None:
        self.eos_ids = vocabulary.eos_ids
        self._vocabulary = vocabulary
        self._state = bare
        self._spaced = spaced  # None once the choice is made
        self._has_space = False
        self._tokens: list[int] = []
        if spaced is not None:
            self._choose_for_forced_text(spaced)

    def _choose_for_forced_text(self, spaced: LLMatcher) -> None:
        """Text that is forced from the start is spelled as the tokenizer spells it: no space before an added token."""
        first = self._forced_by(self._state)[:1]
        tokenizer = self._vocabulary.tokenizer
        if first and (tokenizer.is_special_token(first[0]) or first[0] in self._vocabulary.added.values()):
            self._choose(has_space=tokenizer.decode_bytes(first).startswith(b" "))
        elif len(tokenizer.decode_bytes(self._forced_by(spaced))) > 1:
            self._choose(has_space=True)

    def _choose(self, *, has_space: bool) -> None:
        if has_space and self._spaced is not None:
            self._state = self._spaced
        self._has_space = has_space
        self._spaced = None

    def _begins_with_space(self, tokens: Sequence[int]) -> bool:
        return self._vocabulary.tokenizer.decode_bytes([tokens[0]]).startswith(b" ")

    def copy(self) -> Self:
        twin: Self = copy.copy(self)
        twin._state = self._state.deep_copy()
        twin._spaced = None if self._spaced is None else self._spaced.deep_copy()
        twin._tokens = list(self._tokens)
        return twin

    @property
    def exhausted(self) -> bool:
        """Whether only an end token can follow."""
        return self._state.is_stopped()

    @property
    def text(self) -> str:
        tokenizer = self._vocabulary.tokenizer
        text = tokenizer.decode_str([token for token in self._tokens if not tokenizer.is_special_token(token)])
        return text.removeprefix(" ") if self._has_space else text

    def allowed(self) -> NDArray[np.uint32]:
        if self._spaced is None:
            return self._mask(self._state)
        without_space = self._mask(self._state) & ~self._vocabulary.spaced
        return without_space | self._mask(self._spaced)

    def _mask(self, state: LLMatcher) -> NDArray[np.uint32]:
        mask = self._vocabulary.mask(state)
        self._raise_if_failed(state)
        return mask

    def consume(self, tokens: Sequence[int]) -> None:
        if self._spaced is not None and tokens:
            self._choose(has_space=self._begins_with_space(tokens))
        self._state.consume_tokens(list(tokens))
        self._raise_if_failed(self._state)
        self._tokens += tokens

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._forced_by(self._state) if self._spaced is None else []

    def _forced_by(self, state: LLMatcher) -> list[int]:
        tokens = self._vocabulary.forced_tokens(state)
        self._raise_if_failed(state)
        return tokens

    def valid_part(self, tokens: list[int]) -> list[int]:
        state = self._state
        if self._spaced is not None and tokens and self._begins_with_space(tokens):
            state = self._spaced
        return tokens[: state.validate_tokens(tokens)]

    def _raise_if_failed(self, state: LLMatcher) -> None:
        if not state.is_error():
            return
        reason = state.get_error().splitlines()[0]
        raise InputError(f"The constraint cannot go on after {self.text[-60:]!r}: {_explained(reason)}")


def _explained(reason: str) -> str:
    if "NoExtensionBias" in reason:
        return "no token of this model's vocabulary fits there. Use another constraint or model."
    return f"{reason}. Simplify it."
