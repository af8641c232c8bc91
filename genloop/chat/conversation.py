"""Keeps a chat's messages and its sequence in step. The user may change either.

The messages decide what the next prompt is. A change to the sequence's end is a change to the last reply, and is
written to its message. Past turns and the sequence are checked against the messages before they are reused, so an
interrupt can only lose work.
"""

import contextlib
import copy
import itertools
from typing import Self

import numpy as np

from genloop.arrays import Tokens, shared_length
from genloop.chat.budget import Budget, Opening
from genloop.chat.last_reply import LastReply, text_of
from genloop.chat.overflow import WHOLE, Excerpt
from genloop.chat.prompts import NO_TOKENS, Prompt, PromptBuilder, Turn, contents_of, starts_with
from genloop.chat.recovery import recover
from genloop.chat.reply_states import StatesByReply, Value
from genloop.core.state import CheckedContent, OpenConstraint, SequenceState
from genloop.decoding.options import Options
from genloop.decoding.run import Run, try_out
from genloop.errors import GenloopError, InputError
from genloop.parts import ModelParts
from genloop.sequence import Sequence, state_of
from genloop.text.messages import Message, copied, role_of
from genloop.text.template import TemplateOptions


class Conversation:
    def __init__(
        self, parts: ModelParts, sequence: Sequence, messages: list[Message], template: TemplateOptions, budget: Budget
    ) -> None:
        self.sequence = sequence
        self.conditioning = state_of(sequence).conditioning  # without images
        self._parts = parts
        self._messages = messages
        self._builder = PromptBuilder(parts, template)
        self._budget = budget
        self._excerpt = WHOLE
        self._past: LastReply | list[Turn] = []  # just the turns, if the sequence does not end with a reply
        self._reply_states = StatesByReply()
        self._is_sequence_foreign = False  # whether it was assigned, and the chat has not changed it since

    @property
    def _state(self) -> SequenceState:
        return state_of(self.sequence)

    @property
    def messages(self) -> list[Message]:
        self._follow()
        return self._messages

    def set_messages(self, messages: list[Message]) -> None:
        self._follow()
        self._messages = messages
        self._recover()

    def set_sequence(self, sequence: Sequence) -> None:
        """One that differs only in the last reply becomes that reply. Any other is only a cache."""
        self._prepare_change(strict=False)
        last = self._last_reply()
        self._leave_reply()
        self.sequence = sequence
        last = last.settled(last.message) if last else None
        if last and last.follow(self._state):
            self._past = last
        self._is_sequence_foreign = True
        self._recover()

    def fork(self) -> Self:
        if self._follow():
            self._note_states()
        twin: Self = copy.copy(self)
        twin.sequence = self.sequence.fork()
        twin._messages = copied(self._messages)
        twin._reply_states = self._reply_states.for_copies(self._messages, twin._messages)
        if isinstance(self._past, LastReply):
            index = self._past.place_in(self._messages)
            twin._past = self._past.turns() if index is None else self._past.settled(twin._messages[index])
        return twin

    # What a chat does.

    def start(self, messages: list[Message], prefill: str, options: Options, *, replaces: bool = False) -> LastReply:
        """Begins the reply to `messages`, which become the chat's. With `replaces`, the last reply is of no account."""
        self._prepare_change(strict=not replaces)
        answer = self._builder.answer_for({"role": "assistant", "content": prefill})
        excerpt, (prompt, tokens) = self._fit(messages, answer, NO_TOKENS, prefill, options)
        self._try_out(options)
        self._hold(excerpt, prompt.contents, messages)
        self._state.extend(CheckedContent(tokens))
        self._state.open_constraint = None  # a reply starts its constraint anew, also when it replaces one
        text, _ = text_of(self._parts, prompt, tokens)
        message = {"role": "assistant", **self._parts.template.reply_fields(text)}
        reply = LastReply(self._parts, prompt, len(messages), message, tokens, text)
        self._messages[:] = [*messages, message]
        return self._generate(reply, options)

    def resume(self, options: Options) -> LastReply:
        """Goes on from the last reply's text, without the end token or the stop string that ended it."""
        self._prepare_change()
        self._require_reply("resume")
        self._try_out(options)
        last = self._last_reply() or self._reopen(self._messages)
        value = self._reply_states.value_at_end(last, options.constraint)
        reply = self._open_end(last, value, options)
        self._state.open_constraint = None
        if value and starts_with(reply.tokens, value.tokens[: value.start]):
            self._state.open_constraint = OpenConstraint(options.constraint, len(reply.prompt.ids) + value.start)
        return self._generate(reply, options)

    def rewind(self, count: int) -> None:
        self._prepare_change()
        self._require_reply("rewind")
        last = self._last_reply() or self._reopen(self._messages)
        if not 0 <= count <= len(last.tokens):
            raise InputError(
                f"Cannot rewind by {count} tokens: the last reply has {len(last.tokens)}, so pass 0 to "
                f"{len(last.tokens)}. To go back further, use chat.undo()."
            )
        last.is_superseded = True
        self._past = last.settled(last.message)
        self.sequence.rewind(count)
        self._follow()

    def undo(self) -> None:
        self._prepare_change(strict=False)
        asked = [index for index, message in enumerate(self._messages) if role_of(message) == "user"]
        if not asked:
            raise InputError("There is nothing to undo: the chat has no user message yet.")
        remaining = self._messages[: asked[-1]]
        turns = self._turns_among(remaining)
        if turns and turns[-1].index == len(remaining) - 1:
            prompt = Prompt.before_last(turns)
            reply = turns[-1].reply
            self._hold(self._excerpt, [*prompt.contents, CheckedContent(reply.tokens)], remaining)
            self._past = LastReply(self._parts, prompt, turns[-1].index, remaining[-1], reply.tokens, reply.text)
        else:
            try:
                self._reopen(remaining)
            except GenloopError:  # they end with no reply, or are wrong, which must not prevent an undo
                self._hold(self._excerpt, contents_of(turns), remaining)
                self._past = turns
        del self._messages[len(remaining) :]

    # Following the sequence.

    def _follow(self) -> bool:
        """Writes any change of the sequence to the messages. False if it has one that they cannot take."""
        state = self._state
        if state.catch_up:
            state.catch_up()
        last = self._past
        if not isinstance(last, LastReply):
            return True
        index = last.place_in(self._messages)
        return index is not None and (last.follow(state) or self._follow_into_earlier(last, index))

    def _follow_into_earlier(self, last: LastReply, last_index: int) -> bool:
        """After a rewind into an earlier reply, that one is the last."""
        shared = shared_length(self._state.history(), last.prompt.ids)
        turns = last.prompt.earlier
        start = 0  # of a turn's reply
        for count, turn in enumerate(turns, 1):
            start += len(turn.prompt.ids)
            if start <= shared <= start + len(turn.reply.tokens) and turn.is_among(self._messages):
                prompt = Prompt.before_last(turns[:count])
                message = self._messages[turn.index]
                earlier = LastReply(self._parts, prompt, turn.index, message, turn.reply.tokens, turn.reply.text)
                if not last.is_edited and earlier.follow(self._state):
                    last.is_superseded = True
                    del self._messages[turn.index + 1 : last_index + 1]
                    self._past = earlier
                    return True
            start += turn.kept_tokens
        return False

    def _prepare_change(self, *, strict: bool = True) -> None:
        """With `strict`, refuses to discard a change that the user made to the sequence."""
        is_followed = self._follow()
        last = self._past
        if not isinstance(last, LastReply):
            return
        last.refuse_changes()
        if is_followed:
            self._note_states()
        elif strict and last.place_in(self._messages) is not None:
            has_new_tokens = not starts_with(np.concatenate([last.prompt.ids, last.tokens]), self._state.history())
            if has_new_tokens or not last.is_edited:
                raise InputError(
                    "chat.sequence was changed outside a reply, or after that reply's message was edited, so the "
                    "messages cannot follow it. Call chat.undo() or chat.regenerate(), or assign another "
                    "chat.sequence. For work that the chat should not keep, use chat.sequence.fork()."
                )

    def _note_states(self) -> None:
        if isinstance(self._past, LastReply):
            self._reply_states.note(self._past, self._state)

    def _recover(self) -> None:
        if not self._is_sequence_foreign or self._last_reply():
            return
        with contextlib.suppress(GenloopError):  # wrong messages are reported when they are next used
            held = self._state.history()
            drops_turns = self._budget.overflow == "drop_oldest"
            found = recover(self._parts, self._builder, self._messages, held, drops_turns=drops_turns)
            if found:
                self._excerpt, self._past = found

    # The last reply.

    def _last_reply(self) -> LastReply | None:
        """None unless both the sequence and the messages end with it, unedited."""
        last = self._past
        if not isinstance(last, LastReply) or last.place_in(self._messages) != len(self._messages) - 1:
            return None
        return last if not last.is_edited and last.follow(self._state) else None

    def _require_reply(self, action: str) -> None:
        if not self._messages or role_of(self._messages[-1]) != "assistant":
            raise InputError(f"There is nothing to {action}: the last message is no reply. Use chat.reply() for one.")

    def _open_end(self, last: LastReply, value: Value | None, options: Options) -> LastReply:
        """Makes the sequence end with the last reply's text, in as many of the model's own tokens as spell that."""
        spelling = last
        if value and not starts_with(value.tokens, last.tokens):  # encoded anew, a token may straddle the value's start
            spelling = LastReply(self._parts, value.prompt, last.index, last.message, value.tokens, last.text)
        kept, text, rest = spelling.open_end()
        answer = spelling.prompt.answer if len(kept) or rest else None  # an empty reply starts as any other
        excerpt, (prompt, tokens) = self._fit(self._messages[:-1], answer, kept, rest, options)
        self._leave_reply()
        if spelling is last:  # a sampler's states go back with the tokens that are dropped
            self._state.truncate(len(last.prompt.ids) + len(kept))
            self._reply_states.note(last, self._state)
        self._hold(excerpt, [*prompt.contents, CheckedContent(tokens)], self._messages)
        last.write(text + rest)
        return LastReply(self._parts, prompt, len(self._messages) - 1, last.message, tokens, last.text)

    def _reopen(self, messages: list[Message]) -> LastReply:
        """Makes the sequence end with the last message, a reply of which only the text is known."""
        message = messages[-1] if messages else None
        text = message.get("content") if isinstance(message, dict) and role_of(message) == "assistant" else None
        if message is None or not isinstance(text, str):
            raise InputError("Only a reply that is a dict with a str as its 'content' can be rewound or resumed.")
        answer = self._builder.answer_for(dict(message))
        excerpt, (prompt, tokens) = self._fit(messages[:-1], answer, NO_TOKENS, text, None)
        self._hold(excerpt, [*prompt.contents, CheckedContent(tokens)], messages)
        message.update(self._parts.template.reply_fields(text))
        reply = LastReply(self._parts, prompt, len(messages) - 1, message, tokens, text)
        self._past = reply
        return reply

    def _generate(self, reply: LastReply, options: Options) -> LastReply:
        options.max_length = self._budget.tokens
        decoded, unfinished = text_of(self._parts, reply.prompt, reply.tokens)
        options.is_inside_character = bool(unfinished) and reply.text == decoded
        reply.run = Run(self._parts.context, self._state, options, is_tried_out=True)
        self._past = reply
        return reply

    def _try_out(self, options: Options) -> None:
        """A run on a scratch sequence, so that an unsuitable constraint or drafter fails before anything changes."""
        context = self._parts.context
        scratch = context.new_state(self.conditioning)
        scratch.append(0)
        try_out(context, scratch, options)

    def _leave_reply(self) -> None:
        """From here on, a change to the sequence is the chat's own."""
        if isinstance(self._past, LastReply):
            self._past.is_superseded = True
            self._past = self._past.turns()

    # From messages to the sequence.

    def _turns_among(self, messages: list[Message]) -> list[Turn]:
        turns = self._past.turns() if isinstance(self._past, LastReply) else self._past
        return list(itertools.takewhile(lambda turn: turn.is_among(messages), turns))

    def _fit(
        self, messages: list[Message], answer: Message | None, kept: Tokens, text: str, options: Options | None
    ) -> tuple[Excerpt, Opening]:
        """The prompt for a reply that begins with the tokens `kept` and then `text`. It changes nothing."""
        turns = self._turns_among(messages)
        held = self._state.history()

        def build(excerpt: Excerpt) -> Opening:
            prompt = self._builder.build(excerpt.of(messages), turns if excerpt is self._excerpt else [], held, answer)
            return prompt, self._builder.encode_reply(prompt, kept, text)

        self._parts.context.require_open(self._state)
        excerpt = self._excerpt if self._excerpt.applies_to(messages) else WHOLE
        return self._budget.fit(messages, excerpt, build, options)

    def _hold(self, excerpt: Excerpt, contents: list[CheckedContent], messages: list[Message]) -> None:
        """Makes the sequence hold exactly these contents. It keeps its cache for the prefix that is unchanged."""
        context = self._parts.context
        context.require_open(self._state)
        wanted = context.new_state(self.conditioning)
        for content in contents:
            wanted.extend(content)
        self._leave_reply()
        if excerpt is not self._excerpt:
            self._past = []
            self._excerpt = excerpt
        self._is_sequence_foreign = False
        self._state.become(wanted)
        self._reply_states.carry(messages, self._state)
