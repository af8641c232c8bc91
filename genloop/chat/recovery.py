"""Finds a chat's last reply in a sequence that the chat did not make, such as a restored one."""

from collections.abc import Iterator

import numpy as np

from genloop.arrays import Tokens
from genloop.chat.last_reply import LastReply, text_of
from genloop.chat.overflow import WHOLE, Excerpt, first_within, from_turn, turn_starts
from genloop.chat.prompts import PromptBuilder, has_fields, starts_with
from genloop.errors import ContextLengthError
from genloop.parts import ModelParts
from genloop.text.messages import Message, role_of


def recover(
    parts: ModelParts, builder: PromptBuilder, messages: list[Message], held: Tokens, *, drops_turns: bool
) -> tuple[Excerpt, LastReply] | None:
    """What the tokens `held` show of the messages, and the reply that they end with. None if they hold another chat."""
    index = next((index for index in reversed(range(len(messages))) if role_of(messages[index]) == "assistant"), 0)
    if not index or not len(held):
        return None
    message = messages[index]
    if not isinstance(message, dict) or not isinstance(message.get("content"), str):
        return None
    before = messages[:index]
    for excerpt in _excerpts(parts, builder, before, held) if drops_turns else [WHOLE]:
        for answer in (None, dict(message)):
            prompt = builder.build(excerpt.of(before), [], held, answer)
            tokens = held[len(prompt.ids) :].copy()
            if not starts_with(held, prompt.ids) or np.isin(tokens[:-1], parts.context.eos_ids).any():
                continue
            text = "".join(text_of(parts, prompt, tokens))
            if has_fields(message, parts.template.reply_fields(text)):
                return excerpt, LastReply(parts, prompt, index, message, tokens, text)
            if text.startswith(message["content"]):  # the rest is a stop string
                return excerpt, LastReply(parts, prompt, index, message, tokens, message["content"])
    return None


def _excerpts(parts: ModelParts, builder: PromptBuilder, messages: list[Message], held: Tokens) -> Iterator[Excerpt]:
    """Those that are short enough to be in `held`, longest first. Characters count, since tokens may be split anew."""

    def characters(excerpt: Excerpt) -> float:
        try:
            return len(parts.tokenizer.decode(builder.build(excerpt.of(messages), [], held).ids.tolist()))
        except ContextLengthError:
            return float("inf")

    most = len(parts.tokenizer.decode(held.tolist()))
    if characters(WHOLE) <= most:
        yield WHOLE
    starts = turn_starts(messages)
    for start in starts[first_within(messages, starts, characters, most) :]:
        yield from_turn(messages, start)
