"""Carries stateful samplers' states from turn to turn, and remembers where each reply's constraint began.

A sequence keeps both at its tokens. A chat may rewrite those: a template strips earlier thinking, a message is edited,
or old turns are dropped. So it also keeps them by the reply that they belong to.
"""

import weakref
from typing import NamedTuple

from genloop.arrays import Tokens
from genloop.chat.last_reply import LastReply
from genloop.chat.prompts import Prompt
from genloop.core.state import SamplerState, SequenceState
from genloop.text.messages import Message


class Value(NamedTuple):
    """A reply as it was when it last ended inside a constraint's output."""

    constraint: "weakref.ref[object]"
    prompt: Prompt
    tokens: Tokens
    text: str
    start: int  # how many of the tokens come before that output, such as a prefill's


class _Noted(NamedTuple):
    message: Message  # held, since its id is the key
    sampler_states: SamplerState | None
    value: Value | None


class StatesByReply:
    def __init__(self) -> None:
        self._noted: dict[int, _Noted] = {}

    def note(self, reply: LastReply, state: SequenceState) -> None:
        """For a sequence that ends with that reply."""
        value = self._value_of(reply)
        opened = state.open_constraint
        start = len(reply.prompt.ids)
        if opened is not None and opened.start >= start:
            value = Value(weakref.ref(opened.constraint), reply.prompt, reply.tokens, reply.text, opened.start - start)
        self._noted[id(reply.message)] = _Noted(reply.message, state.sampler_states, value)

    def value_at_end(self, reply: LastReply, constraint: object) -> Value | None:
        """What it had of that constraint's output, unless it has gained other text since."""
        value = self._value_of(reply)
        if value is None or constraint is None or value.constraint() is not constraint:
            return None
        return value if value.text.startswith(reply.text) else None

    def _value_of(self, reply: LastReply) -> Value | None:
        noted = self._noted.get(id(reply.message))
        return noted.value if noted else None

    def for_copies(self, messages: list[Message], copies: list[Message]) -> "StatesByReply":
        twin = StatesByReply()
        for message, copy in zip(messages, copies, strict=True):
            if id(message) in self._noted:
                twin._noted[id(copy)] = self._noted[id(message)]._replace(message=copy)
        return twin

    def carry(self, messages: list[Message], state: SequenceState) -> None:
        """Puts the states after the last reply of these messages at the sequence's end, and forgets other replies."""
        self._noted = {id(message): self._noted[id(message)] for message in messages if id(message) in self._noted}
        kept = next(reversed(self._noted.values())).sampler_states if self._noted else None
        if kept is state.sampler_states:
            return
        latest: dict[object, object] = {}
        while kept is not None:
            latest.setdefault(kept.key, kept.value)
            kept = kept.earlier
        for key, value in latest.items():
            state.keep_sampler_state(key, value)
