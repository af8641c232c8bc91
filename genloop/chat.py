"""`Chat`: a conversation on one sequence, where each turn computes only what is new.

Each turn renders all the messages again. Earlier turns whose text is unchanged keep their tokens, with each reply in
the tokens that the model chose, and only the rest is encoded. The sequence keeps its cache up to the first difference.
"""

import contextlib
import dataclasses
import reprlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from genloop import arguments
from genloop.core.content import content_of_inputs, token_ids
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
class _PastTurn:
    """One turn's share of the rendered conversation, and the tokens and images that stand for it."""

    text: str  # the rendered text between the previous reply and this one
    prompt: CheckedContent  # that text's tokens and images
    reply: Reply
    index: int  # of the reply in the list of messages
    message: Message  # the reply's message, as it was generated
    kept_tokens: int  # how many of the reply's tokens stay in the sequence; the template may trim its end

    def is_among(self, messages: list[Message]) -> bool:
        """Whether the reply is still in its place, unedited. Its message may have gained keys."""
        fields = fields_of(messages[self.index]) if self.index < len(messages) else None
        return fields is not None and all(fields.get(key) == value for key, value in self.message.items())


@dataclass(frozen=True, slots=True)
class _Prompt:
    """A rendered conversation: the past turns that still match it, and the rest."""

    earlier: list[_PastTurn]
    text: str  # what follows the last of those turns
    rest: CheckedContent  # that text's tokens and images

    @property
    def contents(self) -> list[CheckedContent]:
        """All that the sequence must hold, in order."""
        return [*_contents_of(self.earlier), self.rest]


def _contents_of(turns: list[_PastTurn]) -> list[CheckedContent]:
    contents = []
    for turn in turns:
        contents.append(turn.prompt)
        contents.append(CheckedContent(turn.reply.tokens[: turn.kept_tokens]))
    return contents


def _role(message: Any) -> Any:
    return (fields_of(message) or {}).get("role")


class _ReplyStream(Stream):
    """A reply's stream, which keeps the reply's message up to date."""

    def __init__(self, run: Run, sequence: Sequence, template: ChatTemplate, prompt: _Prompt, index: int) -> None:
        super().__init__(run, sequence)
        self.message: Message = {"role": "assistant", "content": ""}
        self.is_superseded = False  # set once the chat has moved on, and the sequence is no longer this reply's
        self._template = template
        self._prompt = prompt
        self._index = index
        self._written = (0, "")  # (steps, text) in the message. One value, so an interrupt cannot split them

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
        """Adds the text of new steps to the message. It is safe to repeat after an interrupt."""
        count, text = self._written
        steps = self._run.output.steps
        if len(steps) > count:
            text += "".join(step.text for step in steps[count:])
            self.message.update(self._template.reply_fields(text))
            self._written = (len(steps), text)

    def past_turns(self) -> list[_PastTurn]:
        """The earlier turns, and this one as far as it has got."""
        prompt = self._prompt
        output = self._run.output
        history = np.concatenate([content.ids for content in prompt.contents])
        tokens = [step.token for step in output.steps]
        reply = Reply.of(self._run.context.tokenizer, history, tokens, output.text)
        message = {"role": "assistant", **self._template.reply_fields(reply.text)}
        return [*prompt.earlier, _PastTurn(prompt.text, prompt.rest, reply, self._index, message, len(tokens))]


class Chat:
    """A conversation. `messages` may be edited: each turn renders it anew and keeps the tokens that still match.

    Past turns and the sequence are checked against the messages before they are reused, so an interrupt can only lose
    work.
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
        # The latest reply's stream, which knows the turns before it. After `undo` or a copy, just the turns.
        self._past: _ReplyStream | list[_PastTurn] = []

    def __copy__(self) -> Self:
        """An independent chat with the same messages. What is cached is copied, not recomputed."""
        twin: Self = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._messages = [copied(message) for message in self.messages]
        twin._sequence = self._sequence.fork()
        twin._past = self._past_turns()
        return twin

    def __deepcopy__(self, memo: Any) -> Self:
        return self.__copy__()

    @property
    def model(self) -> Model:
        return self._model

    @property
    def messages(self) -> list[Message]:
        if isinstance(self._past, _ReplyStream):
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
        self._supersede_stream()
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
        return self._start_reply([*self.messages, {"role": "user", "content": content}], options)

    def regenerate(self, **options: Any) -> Generation:
        """Replaces the last reply. If the last message is no reply, such as a tool's result, it is answered."""
        return self.restream(**options).finish()

    def restream(self, **options: Any) -> Stream:
        """Like `regenerate`, a step at a time."""
        self._last_user_index("regenerate")
        messages = list(self.messages)
        if _role(messages[-1]) == "assistant":
            messages.pop()
        return self._start_reply(messages, options)

    def undo(self) -> None:
        """Removes the last user message and all that follows it."""
        self._refuse_reentry()
        user_index = self._last_user_index("undo")
        remaining = self.messages[:user_index]
        earlier = [each for each in self._past_turns() if each.index < user_index]
        ends_with_generated_reply = False
        if earlier:
            last = earlier[-1]
            earlier[-1] = dataclasses.replace(last, kept_tokens=len(last.reply.tokens))  # with its end token again
            ends_with_generated_reply = last.index == user_index - 1
        contents = _contents_of(earlier)
        if remaining and _role(remaining[-1]) == "assistant" and not ends_with_generated_reply:
            # The caller wrote that reply, so it has no tokens yet.
            with contextlib.suppress(GenloopError):  # messages that are wrong can be undone too
                contents = self._build_prompt(remaining, TemplateOptions(add_generation_prompt=False)).contents
                if _token_count(contents) > self._model.context_length:
                    contents = []
        self._supersede_stream()
        self._sync_sequence(contents)
        del self._messages[user_index:]
        self._past = earlier

    def _past_turns(self) -> list[_PastTurn]:
        return self._past.past_turns() if isinstance(self._past, _ReplyStream) else self._past

    def _refuse_reentry(self) -> None:
        if isinstance(self._past, _ReplyStream) and self._past.is_busy:
            raise InputError(
                "The chat is in the middle of a step, so its own sampler, drafter or stop cannot change it. "
                "To look ahead, use copy.copy(chat)."
            )

    def _supersede_stream(self) -> None:
        if isinstance(self._past, _ReplyStream):
            self._past.is_superseded = True

    def _last_user_index(self, action: str) -> int:
        for index in reversed(range(len(self._messages))):
            if _role(self._messages[index]) == "user":
                return index
        raise InputError(f"There is nothing to {action}: the chat has no user message yet.")

    def _start_reply(self, messages: list[Message], options: dict[str, Any]) -> Stream:
        self._refuse_reentry()
        model = self._model
        checked = Options(**options)
        prompt = self._build_prompt(messages, PLAIN)
        contents = prompt.contents
        if _token_count(contents) > model.context_length:
            raise ContextLengthError(
                f"With this message the chat has {_token_count(contents)} tokens, past the context length of "
                f"{model.context_length}. Shorten it, undo earlier turns, or start a new chat."
            )
        context = self._parts.context
        # A trial run on a scratch sequence, so that an unsuitable constraint or drafter fails before anything changes.
        Run(context, state_of(model.sequence(0)), checked)
        self._supersede_stream()
        self._sync_sequence(contents)
        state = state_of(self._sequence)
        state.open_constraint = None  # a reply starts its constraint anew, also when it replaces one
        run = Run(context, state, checked)
        stream = _ReplyStream(run, self._sequence, self._parts.template, prompt, len(messages))
        self._messages[:] = [*messages, stream.message]
        self._past = stream
        return stream

    def _build_prompt(self, messages: list[Message], options: TemplateOptions) -> _Prompt:
        """Renders the messages, and encodes what follows the last past turn that is still unedited."""
        parts = self._parts
        vision = parts.vision
        if vision:
            rendered, pictures = vision.render(messages, None, options)
        else:
            rendered = parts.template.render(messages, options)
        earlier = []
        offset = 0
        for turn in self._past_turns():
            if not turn.is_among(messages) or not rendered.startswith(turn.text, offset):
                break
            characters, kept_tokens = turn.reply.found_in(rendered, offset + len(turn.text))
            if not kept_tokens:
                break
            earlier.append(dataclasses.replace(turn, kept_tokens=kept_tokens))
            offset += len(turn.text) + characters
        tail = rendered[offset:]
        if vision:
            unseen = pictures[vision.count_pictures(rendered[:offset]) :]
            rest = content_of_inputs(parts.context, vision.encode(tail, unseen, continuation=offset > 0))
        else:
            ids = parts.template.encode(tail, continuation=offset > 0)
            rest = CheckedContent(token_ids(ids, parts.context.vocab_size))
        return _Prompt(earlier, tail, rest)

    def _sync_sequence(self, contents: list[CheckedContent]) -> None:
        """Makes the sequence hold exactly these contents. It keeps its cache for the prefix that is unchanged."""
        context = self._parts.context
        wanted = context.new_state(self._conditioning)
        for content in contents:
            wanted.extend(content)
        context.require_open(state_of(self._sequence))
        state_of(self._sequence).become(wanted)


def _token_count(contents: list[CheckedContent]) -> int:
    return sum(len(content.ids) for content in contents)
