"""The public `Chat`: a conversation on one sequence, where each turn computes only what is new.

It checks arguments, and leaves the work to conversation.py.
"""

import base64
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

from genloop import arguments
from genloop.chat.budget import Budget
from genloop.chat.conversation import Conversation
from genloop.chat.last_reply import LastReply, ReplyStream
from genloop.chat.overflow import Overflow, checked_overflow
from genloop.decoding.options import GenerationOptions, Options, checked_sampler
from genloop.decoding.results import Generation
from genloop.decoding.run import Stream
from genloop.errors import InputError
from genloop.loading.sources import Source
from genloop.model import ImageSizes, Model, parts_of
from genloop.sampling.stateful import AnySampler
from genloop.sequence import Sequence, context_of, state_of
from genloop.text.messages import Message, copied, fields_of, message_list, role_of
from genloop.text.template import template_options


class ReplyOptions(GenerationOptions, total=False):
    prefill: str  # the words that the reply starts with


class SendOptions(ReplyOptions, ImageSizes, total=False):
    """For a message that may have images."""


class Chat:
    """A conversation. `messages` may be edited, and so may the last reply's tokens in `sequence`.

    Options:
        messages: the conversation so far. It is copied.
        tools, chat_template_kwargs: for the template, as in `Model.prepare`.
        sampler: for each call that names none.
        context_tokens: a smaller budget than the model's context length, the reply included.
        overflow: what the model is shown once the messages outgrow the budget. "drop_oldest" leaves out the oldest
            turns, and a callable `(messages) -> fewer messages` chooses for itself. `messages` stays whole.
        adapter: a PEFT LoRA folder.
    """

    @arguments.explains_options
    def __init__(
        self,
        model: Model,
        system: str | None = None,
        *,
        messages: Iterable[Mapping[str, Any]] | None = None,
        tools: Iterable[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        sampler: AnySampler | None = None,
        context_tokens: int | None = None,
        overflow: Overflow = "error",
        adapter: Source | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Chat takes a model from genloop.load(), not {type(model).__name__}.")
        self._model = model
        self._parts = parts_of(model)
        self._parts.template.require()
        self._sampler = checked_sampler(sampler)
        template = template_options(copied(tools), copied(chat_template_kwargs), True, False)
        budget = Budget(_checked_budget(context_tokens, self._parts.context.max_length), checked_overflow(overflow))
        first_messages = _first_messages(system, messages)
        self._conversation = Conversation(
            self._parts, model.sequence(adapter=adapter), first_messages, template, budget
        )

    def __repr__(self) -> str:
        return f"<Chat of {len(self.messages)} messages, with {len(self.sequence)} tokens>"

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: Any) -> Self:
        return self.fork()

    @property
    def model(self) -> Model:
        return self._model

    @property
    def messages(self) -> list[Message]:
        return self._conversation.messages

    @messages.setter
    def messages(self, messages: list[Message]) -> None:
        if not isinstance(messages, list):
            raise InputError(f"chat.messages must be a list of dicts, not {reprlib.repr(messages)}.")
        self._conversation.set_messages(messages)

    @property
    def sequence(self) -> Sequence:
        return self._conversation.sequence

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
        if state_of(sequence).conditioning.key != self._conversation.conditioning.key:
            raise InputError("That sequence has another adapter or other inputs than the chat. Make it with the same.")
        self._conversation.set_sequence(sequence)

    def send(self, text: str, images: Any = None, **options: Unpack[SendOptions]) -> Generation:
        """Adds a user message and generates the reply. The options are those of `Sequence.generate`.

        With `prefill`, the reply starts with those words, and the result's text is what follows them.
        """
        return self.stream(text, images, **options).finish()

    def stream(self, text: str, images: Any = None, **options: Unpack[SendOptions]) -> Stream:
        """Like `send`, a step at a time. The reply is at all times the stream's text."""
        content: Any = text
        if content is None:
            raise InputError("A message's content must be a str or a list of parts, not None.")
        others: dict[str, Any] = dict(options)
        if self._parts.vision:
            sizes = {name: others.pop(name) for name in self._parts.vision.options if name in others}
            if image_parts := _image_parts(images, sizes):
                content = [*image_parts, {"type": "text", "text": text}]
        else:
            self._parts.refuse_images(images)
        return ReplyStream(self._start([*self.messages, {"role": "user", "content": content}], others))

    def reply(self, **options: Unpack[ReplyOptions]) -> Generation:
        """Answers the messages as they stand: after a tool's result, or to speak first."""
        return ReplyStream(self._start(list(self.messages), options)).finish()

    def regenerate(self, **options: Unpack[ReplyOptions]) -> Generation:
        """Replaces the last reply. If the last message is no reply, such as a tool's result, it is answered."""
        return self.restream(**options).finish()

    def restream(self, **options: Unpack[ReplyOptions]) -> Stream:
        """Like `regenerate`, a step at a time."""
        messages = list(self.messages)
        if messages and role_of(messages[-1]) == "assistant":
            messages.pop()
        elif all(role_of(message) != "user" for message in messages):
            raise InputError("There is nothing to regenerate: the chat has no reply and no user message yet.")
        return ReplyStream(self._start(messages, options, replaces=True))

    @arguments.explains_options
    def rewind(self, n: int) -> None:
        """Drops the last reply's last `n` tokens. An end token counts, as it does in `Generation.tokens`."""
        self._conversation.rewind(arguments.integer("n", n))

    def resume(self, **options: Unpack[GenerationOptions]) -> Generation:
        """Goes on with the last reply. The result holds only what is new."""
        return ReplyStream(self._conversation.resume(self._checked(options))).finish()

    def undo(self) -> None:
        """Removes the last user message and all that follows it."""
        self._conversation.undo()

    def fork(self) -> Self:
        """An independent chat with the same messages, cache and settings. The two share their sampler."""
        twin: Self = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._conversation = self._conversation.fork()
        return twin

    def _checked(self, options: Mapping[str, Any]) -> Options:
        return Options(**{"sampler": self._sampler, **options})

    def _start(
        self, messages: list[Message], options: Mapping[str, Any], *, replaces: bool = False, is_request: bool = False
    ) -> LastReply:
        arguments.refuse_unknown(options, list(ReplyOptions.__annotations__))
        others = dict(options)
        prefill = others.pop("prefill", "")
        if not isinstance(prefill, str):
            raise InputError(f"prefill must be a str, not {reprlib.repr(prefill)}.")
        if not messages:
            raise InputError(
                "There is nothing to reply to. To have the model speak first, give the chat a system message."
            )
        checked = self._checked(others)
        if is_request:
            checked = checked.for_request()
        return self._conversation.start(messages, prefill, checked, replaces=replaces)


def start_reply(chat: Chat, options: ReplyOptions) -> LastReply:
    """For genloop's own modules: `chat.reply`, whose run the caller drives beside others."""
    return chat._start(list(chat.messages), options, is_request=True)  # noqa: SLF001


def _checked_budget(context_tokens: int | None, context_length: int) -> int:
    if context_tokens is None:
        return context_length
    if arguments.integer("context_tokens", context_tokens, least=1) > context_length:
        raise InputError(f"context_tokens must be at most the model's {context_length}, not {context_tokens}.")
    return int(context_tokens)


def _first_messages(system: str | None, messages: Iterable[Mapping[str, Any]] | None) -> list[Message]:
    if system is not None and not isinstance(system, str):
        raise InputError(f"system must be a str, not {type(system).__name__}. A conversation goes in messages=.")
    given = [] if messages is None else arguments.items("messages", messages, "dicts")
    if given:
        message_list(given)  # checks them
    copies: list[Message] = [copied(dict(fields_of(message) or {})) for message in given]
    if system is None:
        return copies
    if not copies or copies[0]["role"] != "system":
        return [{"role": "system", "content": system}, *copies]
    if copies[0].get("content") != system:
        raise InputError("The messages begin with another system message than system=. Pass only one of them.")
    return copies


def _image_parts(images: Any, sizes: dict[str, Any]) -> list[dict[str, Any]]:
    """Each image is kept as it is now, since a file or an array may change, and as text, which JSON can hold."""
    from genloop.vision.images import snapshot
    from genloop.vision.messages import image_list

    files = [snapshot(image).as_file() for image in image_list(images)]
    return [{"type": "image", "base64": base64.b64encode(file).decode(), **sizes} for file in files]
