"""A conversation on one sequence. Each turn computes only what is new."""

import contextlib
import dataclasses
import reprlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from genloop import arguments
from genloop.core.content import checked_inputs, token_ids
from genloop.core.state import CheckedContent
from genloop.decoding.options import Options
from genloop.decoding.results import Generation, Step
from genloop.decoding.run import Run, Stream
from genloop.errors import ContextLengthError, GenloopError, InputError
from genloop.loading.sources import Source
from genloop.model import Model, parts_of
from genloop.sequence import Sequence, context_of, state_of
from genloop.text.messages import Message, copied, fields_of
from genloop.text.reply import Reply
from genloop.text.template import PLAIN, ChatTemplate, TemplateOptions


@dataclass(frozen=True, slots=True)
class _Exchange:
    """One turn's share of the rendered conversation, and the tokens and images that stand for it."""

    text: str  # from the end of the reply before
    prompt: CheckedContent
    reply: Reply
    position: int  # of the reply's message
    message: Message  # as it was generated
    used: int  # how many of the reply's tokens the next exchange goes on from

    def is_among(self, messages: list[Message]) -> bool:
        """Whether the reply is still in its place, unedited. Its message may have gained keys."""
        fields = fields_of(messages[self.position]) if self.position < len(messages) else None
        return fields is not None and all(fields.get(key) == value for key, value in self.message.items())


@dataclass(frozen=True, slots=True)
class _Prompt:
    """The exchanges that still match the messages, and the rest of the rendered conversation."""

    earlier: list[_Exchange]
    text: str
    rest: CheckedContent

    @property
    def pieces(self) -> list[CheckedContent]:
        return [*_pieces(self.earlier), self.rest]


def _pieces(exchanges: list[_Exchange]) -> list[CheckedContent]:
    return [piece for each in exchanges for piece in (each.prompt, CheckedContent(each.reply.tokens[: each.used]))]


def _role(message: Any) -> Any:
    return (fields_of(message) or {}).get("role")


class _Turn(Stream):
    """A reply's stream, which keeps the reply's message up to date."""

    def __init__(self, run: Run, sequence: Sequence, template: ChatTemplate, prompt: _Prompt, position: int) -> None:
        super().__init__(run, sequence)
        self.message: Message = {"role": "assistant", "content": ""}
        self.is_superseded = False
        self._template = template
        self._prompt = prompt
        self._position = position
        self._written = (0, "")  # how many steps the message has, and their text

    def __next__(self) -> Step:
        if self.is_superseded and not self._run.finished and not self._closed:
            raise InputError("The chat was changed while this reply was being generated. Start a new turn.")
        step = super().__next__()
        self.update_message()
        return step

    @property
    def is_busy(self) -> bool:
        return self._is_stepping

    def update_message(self) -> None:
        """Adds the steps that it lacks. After an interrupt, the next call does the same again."""
        count, text = self._written
        steps = self._run.output.steps
        if len(steps) > count:
            text += "".join(step.text for step in steps[count:])
            self.message.update(self._template.reply_fields(text))
            self._written = (len(steps), text)

    def exchanges(self) -> list[_Exchange]:
        """The earlier ones, and this one as far as it has got."""
        prompt = self._prompt
        output = self._run.output
        history = np.concatenate([piece.ids for piece in prompt.pieces])
        tokens = [step.token for step in output.steps]
        reply = Reply.of(self._run.context.tokenizer, history, tokens, output.text)
        message = {"role": "assistant", **self._template.reply_fields(reply.text)}
        return [*prompt.earlier, _Exchange(prompt.text, prompt.rest, reply, self._position, message, len(tokens))]


class Chat:
    """`messages` is the truth, and may be edited: each turn renders it anew and keeps the tokens that still match.

    All else is checked against the messages before it is used, so an interrupt can only lose work.
    """

    @arguments.explains_options
    def __init__(self, model: Model, system: str | None = None, *, adapter: Source | None = None) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Chat takes a model from genloop.load(), not {type(model).__name__}.")
        if system is not None and not isinstance(system, str):
            raise InputError(f"system must be a str, not {type(system).__name__}.")
        self._model = model
        self._parts = parts_of(model)
        self._parts.template.require()
        self._messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._sequence = model.sequence(adapter=adapter)
        self._conditioning = state_of(self._sequence).conditioning  # without images
        self._past: _Turn | list[_Exchange] = []  # the latest turn knows those before it

    def __copy__(self) -> Self:
        """An independent chat with the same messages. What is cached is copied, not recomputed."""
        twin: Self = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._messages = [copied(message) for message in self.messages]
        twin._sequence = self._sequence.fork()
        twin._past = self._exchanges()
        return twin

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    @property
    def model(self) -> Model:
        return self._model

    @property
    def messages(self) -> list[Message]:
        if isinstance(self._past, _Turn):
            self._past.update_message()
        return self._messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        if not isinstance(messages, list):
            raise InputError(f"chat.messages must be a list of dicts, not {reprlib.repr(messages)}.")
        self._messages = messages

    @property
    def sequence(self) -> Sequence:
        return self._sequence

    @sequence.setter
    def sequence(self, sequence: Sequence) -> None:
        if not isinstance(sequence, Sequence):
            raise InputError(f"chat.sequence must be a Sequence, not {type(sequence).__name__}.")
        context = self._parts.context
        if context_of(sequence) is not context:
            raise InputError(
                "That sequence belongs to another model. To change models, make a new Chat and give it these messages."
            )
        context.require_open(state_of(sequence))
        if state_of(sequence).conditioning.key != self._conditioning.key:
            raise InputError("That sequence has another adapter or other inputs than the chat. Make it with the same.")
        self._refuse_reentry()
        self._end_turn()
        self._sequence = sequence

    def send(self, text: str, images: Any = None, **options: Any) -> Generation:
        """Adds a user message and generates the reply. The options are those of `Sequence.generate`.

        With images, also those of `Model.prepare`.
        """
        return self.stream(text, images, **options).finish()

    def stream(self, text: str, images: Any = None, **options: Any) -> Stream:
        """Like `send`, a step at a time. If the stream is left early, the reply is what was yielded."""
        content: Any = text
        if content is None:
            raise InputError("A message's content must be a str or a list of parts, not None.")
        if self._parts.vision:
            from genloop.vision.images import snapshot
            from genloop.vision.messages import IMAGE_OPTIONS, image_list

            # Each is kept as it is now: a file or an array may change before the next turn.
            sizes = {name: options.pop(name) for name in IMAGE_OPTIONS if name in options}
            image_parts = [{"type": "image", "image": snapshot(image), **sizes} for image in image_list(images)]
            if image_parts:
                content = [*image_parts, {"type": "text", "text": text}]
        else:
            self._parts.refuse_images(images)
        return self._reply([*self.messages, {"role": "user", "content": content}], options)

    def regenerate(self, **options: Any) -> Generation:
        """Replaces the last reply. If the last message is no reply, such as a tool's result, it is answered."""
        return self.restream(**options).finish()

    def restream(self, **options: Any) -> Stream:
        """Like `regenerate`, a step at a time."""
        self._last_question("regenerate")
        messages = list(self.messages)
        if _role(messages[-1]) == "assistant":
            messages.pop()
        return self._reply(messages, options)

    def undo(self) -> None:
        """Removes the last user message and all that follows it."""
        self._refuse_reentry()
        question = self._last_question("undo")
        remaining = self.messages[:question]
        earlier = [each for each in self._exchanges() if each.position < question]
        if earlier:
            earlier[-1] = dataclasses.replace(earlier[-1], used=len(earlier[-1].reply.tokens))
        pieces = _pieces(earlier)
        ends_with_own_reply = earlier and earlier[-1].position == question - 1
        if remaining and _role(remaining[-1]) == "assistant" and not ends_with_own_reply:
            with contextlib.suppress(GenloopError):  # messages that are wrong can be undone too
                pieces = self._prompt(remaining, TemplateOptions(add_generation_prompt=False)).pieces
                pieces = pieces if _length(pieces) <= self._model.context_length else []
        self._end_turn()
        self._hold(pieces)
        del self._messages[question:]
        self._past = earlier

    def _exchanges(self) -> list[_Exchange]:
        return self._past.exchanges() if isinstance(self._past, _Turn) else self._past

    def _refuse_reentry(self) -> None:
        if isinstance(self._past, _Turn) and self._past.is_busy:
            raise InputError(
                "The chat is in the middle of a step, so its own sampler, drafter or stop cannot change it. "
                "To look ahead, use copy.copy(chat)."
            )

    def _end_turn(self) -> None:
        if isinstance(self._past, _Turn):
            self._past.is_superseded = True

    def _last_question(self, action: str) -> int:
        for index in reversed(range(len(self._messages))):
            if _role(self._messages[index]) == "user":
                return index
        raise InputError(f"There is nothing to {action}: the chat has no user message yet.")

    def _reply(self, messages: list[Message], options: dict[str, Any]) -> Stream:
        self._refuse_reentry()
        model = self._model
        checked = Options(**options)
        prompt = self._prompt(messages, PLAIN)
        pieces = prompt.pieces
        if _length(pieces) > model.context_length:
            raise ContextLengthError(
                f"With this message the chat has {_length(pieces)} tokens, past the context length of "
                f"{model.context_length}. Shorten it, undo earlier turns, or start a new chat."
            )
        context = self._parts.context
        Run(
            context, state_of(model.sequence(0)), checked
        )  # an unsuitable constraint or drafter fails before any change
        self._end_turn()
        self._hold(pieces)
        state = state_of(self._sequence)
        state.open_constraint = None  # a reply starts its constraint anew, also when it replaces one
        turn = _Turn(Run(context, state, checked), self._sequence, self._parts.template, prompt, len(messages))
        self._messages[:] = [*messages, turn.message]
        self._past = turn
        return turn

    def _prompt(self, messages: list[Message], options: TemplateOptions) -> _Prompt:
        """The rest starts where a reply's own tokens end. An edited reply is encoded along with its prompt."""
        parts = self._parts
        vision = parts.vision
        if vision:
            rendered, pictures = vision.render(messages, None, options)
        else:
            rendered = parts.template.render(messages, options)
        earlier = []
        offset = 0
        for exchange in self._exchanges():
            if not exchange.is_among(messages) or not rendered.startswith(exchange.text, offset):
                break
            characters, used = exchange.reply.found_in(rendered, offset + len(exchange.text))
            if not used:
                break
            earlier.append(dataclasses.replace(exchange, used=used))
            offset += len(exchange.text) + characters
        tail = rendered[offset:]
        if vision:
            unseen = pictures[vision.count_pictures(rendered[:offset]) :]
            rest = checked_inputs(parts.context, vision.encode(tail, unseen, continuation=offset > 0))
        else:
            rest = CheckedContent(
                token_ids(parts.template.encode(tail, continuation=offset > 0), parts.context.vocab_size)
            )
        return _Prompt(earlier, tail, rest)

    def _hold(self, pieces: list[CheckedContent]) -> None:
        """Makes the sequence hold these, keeping the cache for the part that it already has."""
        context = self._parts.context
        wanted = context.new_state(self._conditioning)
        for piece in pieces:
            wanted.extend(piece)
        context.require_open(state_of(self._sequence))
        state_of(self._sequence).become(wanted)


def _length(pieces: list[CheckedContent]) -> int:
    return sum(len(piece.ids) for piece in pieces)
