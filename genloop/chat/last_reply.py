"""A chat's last reply. Its tokens are those that end the sequence, whoever put them there, and its message follows."""

import functools
import threading
import weakref
from collections.abc import Callable

import numpy as np

from genloop.arrays import Tokens
from genloop.chat.prompts import Prompt, Turn, has_fields, starts_with
from genloop.core.state import SequenceState
from genloop.decoding.results import Step
from genloop.decoding.run import Run, Stream
from genloop.errors import InputError
from genloop.parts import ModelParts
from genloop.text.detokenizer import Detokenizer
from genloop.text.messages import Message
from genloop.text.reply import Reply


class LastReply:
    def __init__(
        self, parts: ModelParts, prompt: Prompt, index: int, message: Message, tokens: Tokens, text: str
    ) -> None:
        """`message` is the one at `index` in the chat's messages. The reply begins with `tokens`, shown as `text`."""
        self.prompt = prompt
        self.index = index
        self.message = message
        self.tokens = tokens  # as `follow` last found them
        self.text = text  # as it was last written to the message
        self.run: Run | None = None  # the generation that goes on from that beginning
        self.is_superseded = False  # set once the chat has moved on, and the sequence is no longer this reply's
        self.refuse_changes: Callable[[], None] = lambda: None  # raises while whoever drives the run needs the chat
        self._parts = parts
        self._beginning = (tokens, text)
        self._fields = parts.template.reply_fields(text)
        self._joined: tuple[int, Step | None, str] = (0, None, text)  # the run's steps so far, the last, and the text
        self._shown_step: Step | None = None  # the run's last, when the message was last brought up to date
        self._followed: tuple[object, bool] = (None, True)  # what `follow` last looked at, and its answer
        self._lock = threading.RLock()  # an engine's thread may write while another reads the messages

    def settled(self, message: Message) -> "LastReply":
        """A copy as it stands, with no generation."""
        return LastReply(self._parts, self.prompt, self.index, message, self.tokens, self.text)

    def place_in(self, messages: list[Message]) -> int | None:
        """Where its message is now. One that has been replaced by an equal dict is still there."""
        for index in reversed(range(len(messages))):
            if messages[index] is self.message:
                return index
        other = messages[self.index] if self.index < len(messages) else None
        if isinstance(other, dict) and other.get("role") == "assistant" and has_fields(other, self._fields):
            self.message = other
            return self.index
        return None

    @property
    def is_edited(self) -> bool:
        return not has_fields(self.message, self._fields)

    def reply(self) -> Reply:
        parts = self._parts
        gap = _decoded_gap(parts, self.prompt)
        return Reply.of(parts.tokenizer, self.prompt.ids, self.tokens, self.text, parts.context.eos_ids, gap)

    def turns(self) -> list[Turn]:
        """The earlier turns, and this one as far as it has got."""
        prompt = self.prompt
        fields = {"role": "assistant", **self._fields}
        turn = Turn(
            prompt.text, prompt.rest, prompt.answer, prompt.gap, self.reply(), self.index, fields, len(self.tokens)
        )
        return [*prompt.earlier, turn]

    def open_end(self) -> tuple[Tokens, str, str]:
        """What to go on from: the tokens that stay, their text, and the rest of the reply's text."""
        decoded, unfinished = text_of(self._parts, self.prompt, self.tokens)
        has_ended = np.isin(self.tokens, self._parts.context.eos_ids).any()
        if unfinished and not has_ended and self.text in (decoded, decoded + unfinished):
            return self.tokens, decoded, ""  # the next token may complete the character
        characters, count = next(reversed(self.reply().boundaries), (0, 0))
        return self.tokens[:count], self.text[:characters], self.text[characters:]

    def write(self, text: str) -> None:
        if text == self.text:
            return
        self._followed = (None, True)
        fields = self._parts.template.reply_fields(text)
        try:
            self._set(fields, text)
        except BaseException:  # half of it would pass for an edit by the user
            self._set(fields, text)
            raise

    def show_steps(self) -> None:
        """Brings the message up to date with the run. It is safe to repeat after an interrupt."""
        with self._lock:
            if not self.is_superseded:
                self._show(self._generated_text())

    def _show(self, text: str) -> None:
        """Only a further step, or a rewind of the stream, overwrites the user's edit. The end of a stream does not."""
        steps = self.run.output.steps if self.run else []
        step = steps[-1] if steps else None
        if step is not self._shown_step or not self.is_edited:
            self.write(text)
        self._shown_step = step

    def follow(self, state: SequenceState) -> bool:
        """Brings the message up to date with the sequence. False if no reply explains how that has changed."""
        with self._lock:
            progress = (len(self.run.output.steps), self.run.finished) if self.run else None
            seen = (state, state.version, state.length, progress)
            if seen != self._followed[0]:
                self._followed = (seen, self._follow(state))
            return self._followed[1]

    def _follow(self, state: SequenceState) -> bool:
        held = state.history()
        start = len(self.prompt.ids)
        tokens = held[start:].copy()
        has_new_image = any(image.positions[-1] >= start for image in state.conditioning.images)
        if has_new_image or not starts_with(held, self.prompt.ids):
            return False
        steps = self.run.output.steps if self.run else []
        generated = np.array([*self._beginning[0].tolist(), *(step.token for step in steps)], np.int64)
        text = self._generated_text()
        if not np.array_equal(tokens, generated):  # someone else has changed the sequence
            if self.is_edited or self._goes_past_its_end(tokens):
                return False
            decoded, unfinished = text_of(self._parts, self.prompt, tokens)
            if not starts_with(generated, tokens):
                text = decoded + unfinished
            elif not decoded.startswith(text):  # a rewind must not bring a stop string to light
                text = decoded
        self.tokens = tokens
        self._show(text)
        return True

    def _goes_past_its_end(self, tokens: Tokens) -> bool:
        """Whether its end token is followed by the markers of another turn."""
        tokenizer = self._parts.tokenizer
        eos_ids = self._parts.context.eos_ids
        ends = np.flatnonzero(np.isin(tokens, eos_ids))
        after = tokens[ends[0] :].tolist() if len(ends) else []
        return any(token in tokenizer.control and token not in (*eos_ids, *tokenizer.markup) for token in after)

    def _generated_text(self) -> str:
        if self.run is None:
            return self._beginning[1]
        if self.run.finished:
            return self._beginning[1] + self.run.output.text
        steps = self.run.output.steps
        count, last, text = self._joined
        if count and (len(steps) < count or steps[count - 1] is not last):  # the stream was rewound
            count = 0
            text = self._beginning[1]
        new = steps[count:]
        if new:
            text += "".join(step.text for step in new)
            self._joined = (count + len(new), new[-1], text)
        return text

    def _set(self, fields: Message, text: str) -> None:
        for name in self._fields.keys() - fields.keys():
            self.message.pop(name, None)
        self.message.update(fields)
        self._fields = fields
        self.text = text


def text_of(parts: ModelParts, prompt: Prompt, tokens: Tokens) -> tuple[str, str]:
    """The text that a stream gives for a reply's tokens, and what it adds at its end for an unfinished character."""
    detokenizer = Detokenizer(parts.tokenizer, prompt.ids)
    text = "".join(detokenizer.push(token) for token in tokens.tolist() if token not in parts.context.eos_ids)
    return text.removeprefix(_decoded_gap(parts, prompt)), detokenizer.flush()


def _decoded_gap(parts: ModelParts, prompt: Prompt) -> str:
    """The template's spaces that decoding puts before the reply's text. They are no part of its message."""
    if not prompt.gap:
        return ""
    sample = parts.tokenizer.encode_after(prompt.ids, prompt.gap + "a")  # a tokenizer may add a space, or drop one
    return "".join(map(Detokenizer(parts.tokenizer, prompt.ids).push, sample)).removesuffix("a")


class ReplyStream(Stream):
    """A reply's stream, which keeps the reply's message up to date."""

    def __init__(self, reply: LastReply) -> None:
        assert reply.run
        super().__init__(reply.run)
        self._reply = reply
        reply.refuse_changes = functools.partial(_refuse_reentry, weakref.ref(self))

    @property
    def is_stepping(self) -> bool:
        return self._is_stepping

    def __next__(self) -> Step:
        if not self._run.finished and not self._closed:
            self._refuse_superseded()
        try:
            return super().__next__()
        finally:
            self._reply.show_steps()

    def rewind(self, n: int) -> None:
        self._refuse_superseded()
        super().rewind(n)
        self._reply.show_steps()

    def _cancel(self) -> None:
        super()._cancel()
        self._reply.show_steps()

    def _refuse_superseded(self) -> None:
        if self._reply.is_superseded:
            raise InputError("The chat was changed while this reply was being generated. Start a new turn.")


def _refuse_reentry(reference: "weakref.ref[ReplyStream]") -> None:
    stream = reference()
    if stream is not None and stream.is_stepping:
        raise InputError(
            "The chat is in the middle of a step, so its own sampler, drafter or stop cannot change it. "
            "To look ahead, use chat.fork()."
        )
