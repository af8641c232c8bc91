"""Carries stateful samplers' states from turn to turn.

A sequence keeps them at the tokens that were chosen. A chat may rewrite those tokens: a template strips earlier
thinking, a message is edited, or old turns are dropped. So it also keeps them by the reply that they follow.
"""

from genloop.core.state import SamplerState, SequenceState
from genloop.text.messages import Message


class StatesByReply:
    def __init__(self) -> None:
        self._states: dict[int, tuple[Message, SamplerState | None]] = {}  # by the id of the message, which it holds

    def note(self, message: Message, state: SequenceState) -> None:
        """For a sequence that ends with that reply."""
        self._states[id(message)] = (message, state.sampler_states)

    def for_copies(self, messages: list[Message], copies: list[Message]) -> "StatesByReply":
        twin = StatesByReply()
        for message, copy in zip(messages, copies, strict=True):
            if id(message) in self._states:
                twin._states[id(copy)] = (copy, self._states[id(message)][1])
        return twin

    def carry(self, messages: list[Message], state: SequenceState) -> None:
        """Puts the states after the last reply of these messages at the sequence's end, and forgets all others."""
        self._states = {id(message): self._states[id(message)] for message in messages if id(message) in self._states}
        _, kept = next(reversed(self._states.values()), (None, None))
        if kept is state.sampler_states:
            return
        latest: dict[object, object] = {}
        while kept is not None:
            latest.setdefault(kept.key, kept.value)
            kept = kept.earlier
        for key, value in latest.items():
            state.keep_sampler_state(key, value)
