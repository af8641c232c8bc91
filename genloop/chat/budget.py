"""Fits a chat's next prompt, and room for its reply, into the tokens that it may use."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from genloop.arrays import Tokens
from genloop.chat.overflow import Excerpt, Overflow, shortened
from genloop.chat.prompts import Prompt
from genloop.decoding.options import Options
from genloop.errors import ContextLengthError
from genloop.text.messages import Message

Opening = tuple[Prompt, Tokens]  # a prompt, and the tokens that its reply begins with


@dataclass(frozen=True)
class Budget:
    tokens: int  # the most that the sequence may have
    overflow: Overflow

    def fit(
        self, messages: list[Message], excerpt: Excerpt, build: Callable[[Excerpt], Opening], options: Options | None
    ) -> tuple[Excerpt, Opening]:
        """`excerpt`, or if that leaves too little room for a generation with these options, a shorter one."""
        limit = self.tokens - self._reply_room(options)
        try:
            opening = build(excerpt)
        except ContextLengthError:
            if self.overflow == "error":
                raise
        else:
            if _length(opening) <= limit or self.overflow == "error":
                return excerpt, self._checked(opening)

        def measure(candidate: Excerpt) -> float:
            try:
                return _length(build(candidate))
            except ContextLengthError:  # a text or an image that is too large even to encode
                return math.inf

        excerpt = shortened(self.overflow, messages, excerpt, measure, limit)
        return excerpt, self._checked(build(excerpt))

    def _reply_room(self, options: Options | None) -> int:
        """Half of the budget at most, or a generous `max_tokens` would cost the chat all of its history."""
        return 0 if options is None else max(min(options.max_tokens, self.tokens // 2), options.min_tokens)

    def _checked(self, opening: Opening) -> Opening:
        if _length(opening) <= self.tokens:
            return opening
        if self.overflow == "error":
            remedy = "Shorten it, undo earlier turns, or make the chat with overflow='drop_oldest'."
        else:
            remedy = "That is after overflow= has left out all that it can. Shorten this message or the system message."
        raise ContextLengthError(
            f"With this message the chat has {_length(opening)} tokens, past the context length of {self.tokens}. "
            f"{remedy}"
        )


def _length(opening: Opening) -> int:
    prompt, tokens = opening
    return len(prompt.ids) + len(tokens)
