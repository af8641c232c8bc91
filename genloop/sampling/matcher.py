"""Follows one generation through a constraint's grammar, and says which tokens may or must come next."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from genloop.errors import InputError
from genloop.sampling.vocabulary import Vocabulary


class Matcher:
    """Wraps llguidance's parser state, and deals with the space that a SentencePiece tokenizer puts before a text.

    Where that space may come, it is no part of the value. The matcher then starts with two states: `state` for the
    grammar, and `space_state` for a space and then the grammar. The first token decides which one goes on.
    """

    def __init__(self, vocabulary: Vocabulary, state: LLMatcher, space_state: LLMatcher | None = None) -> None:
        self.eos_ids = vocabulary.eos_ids
        self._vocabulary = vocabulary
        self._state = state
        self._space_state = space_state  # None once it is decided
        self._has_space = False
        self._tokens: list[int] = []
        if space_state is not None:
            self._decide_for_forced_text(space_state)

    def _decide_for_forced_text(self, space_state: LLMatcher) -> None:
        """Text that is forced from the start is spelled as the tokenizer spells it: no space before an added token."""
        first = self._forced_by(self._state)[:1]
        tokenizer = self._vocabulary.tokenizer
        if first and (tokenizer.is_special_token(first[0]) or first[0] in self._vocabulary.added.values()):
            self._decide_space(has_space=tokenizer.decode_bytes(first).startswith(b" "))
        elif len(tokenizer.decode_bytes(self._forced_by(space_state))) > 1:
            self._decide_space(has_space=True)

    def _decide_space(self, *, has_space: bool) -> None:
        if has_space and self._space_state is not None:
            self._state = self._space_state
        self._has_space = has_space
        self._space_state = None

    def _begins_with_space(self, tokens: Sequence[int]) -> bool:
        return self._vocabulary.tokenizer.decode_bytes([tokens[0]]).startswith(b" ")

    def copy(self) -> Self:
        twin: Self = copy.copy(self)
        twin._state = self._state.deep_copy()
        twin._space_state = None if self._space_state is None else self._space_state.deep_copy()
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
        """The bitmask of the tokens that may come next."""
        if self._space_state is None:
            return self._mask(self._state)
        without_space = self._mask(self._state) & ~self._vocabulary.starts_with_space
        return without_space | self._mask(self._space_state)

    def _mask(self, state: LLMatcher) -> NDArray[np.uint32]:
        mask = self._vocabulary.mask(state)
        self._raise_if_failed(state)
        return mask

    def consume(self, tokens: Sequence[int]) -> None:
        if self._space_state is not None and tokens:
            self._decide_space(has_space=self._begins_with_space(tokens))
        self._state.consume_tokens(list(tokens))
        self._raise_if_failed(self._state)
        self._tokens += tokens

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._forced_by(self._state) if self._space_state is None else []

    def _forced_by(self, state: LLMatcher) -> list[int]:
        tokens = self._vocabulary.forced_tokens(state)
        self._raise_if_failed(state)
        return tokens

    def valid_part(self, tokens: list[int]) -> list[int]:
        """The longest prefix of a draft that the grammar accepts. Nothing is consumed."""
        state = self._state
        if self._space_state is not None and tokens and self._begins_with_space(tokens):
            state = self._space_state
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
