"""Renders chat templates as transformers does, except that a message's text never becomes a marker (escaping.py)."""

import contextlib
import functools
import hashlib
import json
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from genloop import arguments
from genloop.errors import GenloopError, InputError, ModelError
from genloop.text.escaping import MarkerEscaper, secret_digits
from genloop.text.markup import has_channels, split_channels
from genloop.text.messages import (
    REASONING_FIELDS,
    Message,
    Messages,
    fields_of,
    holds_data,
    joined_text,
    message_list,
    plain_data,
    with_reasoning_aliases,
)
from genloop.text.template_source import DEFAULT, TOOL_USE, compiled, find_sources
from genloop.text.tokenizer import Tokenizer, any_of

_ARGUMENTS = ("messages", "tools", "add_generation_prompt", "continue_final_message")
_MARKER_SHAPE = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # <|name|>, also with DeepSeek's full-width bars
_THINK_TAG = re.compile(r"</?think>")
_OPEN_END = secret_digits()  # put after a message that is to be continued, to find its end in the rendered text


@dataclass(frozen=True)
class TemplateOptions:
    """What a template is given besides the messages."""

    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


PLAIN = TemplateOptions()


def template_options(
    tools: Any, variables: Any, add_generation_prompt: Any, continue_final_message: Any
) -> TemplateOptions:
    """The checked arguments of `Model.prepare`."""
    if tools is not None:
        tools = arguments.items("tools", tools, "JSON schemas in dicts")
        for tool in tools:
            if fields_of(tool) is None:
                raise InputError(
                    f"A tool must be a JSON schema in a dict, not {reprlib.repr(tool)}. Write it as "
                    "{'type': 'function', 'function': {'name': ..., 'description': ..., 'parameters': ...}}."
                )
    variables = {} if variables is None else variables
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise InputError(
            f"chat_template_kwargs must be a dict of the template's variables, not {reprlib.repr(variables)}."
        )
    for name in _ARGUMENTS:
        if name in variables:
            raise InputError(f"{name} does not go in chat_template_kwargs. Pass it beside them.")
    flags = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise InputError(f"{name} must be True or False, not {reprlib.repr(flag)}.")
    prompted = bool(add_generation_prompt) and not continue_final_message
    return TemplateOptions(tools, variables, prompted, bool(continue_final_message))


class ChatTemplate:
    """A model's templates. Rendered text may hold escapes, so only this class's `encode` can turn it into ids."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, context_length: int, title: str) -> None:
        self._title = title
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._sources = find_sources(folder, tokenizer.config.chat_template)
        tokenizer.note_template(self._sources.get(DEFAULT, ""), functools.cache(self._reply_header))
        self._compiled: dict[str, Any] = {}
        self._takes_parts: dict[str, bool] = {}  # by role
        self._reserved: set[int] = set()
        self._escapers: dict[frozenset[int], MarkerEscaper] = {}  # by what is reserved

    @property
    def exists(self) -> bool:
        return DEFAULT in self._sources

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._sources, sort_keys=True).encode()).hexdigest()

    def require(self) -> None:
        if not self.exists:
            raise ModelError(
                f"{self._title} has no chat template. Load an instruction-tuned model, or use model.sequence."
            )

    def reserve(self, token: int) -> None:
        """Makes an added token, such as the image token, a marker. Call it only while the model loads."""
        if token in self._tokenizer.added:
            self._reserved.add(token)

    @property
    def escaper(self) -> MarkerEscaper:
        key = frozenset(self._reserved)
        if key not in self._escapers:
            self._escapers.setdefault(key, self._new_escaper())  # threads must agree on one
        return self._escapers[key]

    def render(self, messages: Messages, options: TemplateOptions = PLAIN, *, parts: bool = False) -> str:
        """The prompt's text. With `parts`, as for a vision model, a list of parts goes to the template as it is."""
        self.require()
        listed = [self._normalized(message, parts) for message in message_list(messages)]
        name = TOOL_USE if options.tools is not None and TOOL_USE in self._sources else DEFAULT
        escaper = self.escaper
        inputs = self._inputs(listed, options, escaper.escape)
        rendered = self._rendered(name, inputs, options)
        # A template that joins or edits texts could put a marker together from their ends. Escaping every sign that
        # begins a marker prevents that, but is used only if the template renders the same text with those escapes.
        strict_inputs = self._inputs(listed, options, escaper.escape_openers)
        if strict_inputs != inputs:
            with contextlib.suppress(GenloopError):
                strict = self._rendered(name, strict_inputs, options)
                if escaper.unescape(strict) == escaper.unescape(rendered):
                    return escaper.drop_needless_escapes(strict)
        return rendered

    def encode(self, text: str, *, continuation: bool = False) -> list[int]:
        """Encodes rendered text, or a tail of it."""
        return self.escaper.encode(text, continuation=continuation)

    def reply_fields(self, text: str) -> Message:
        """The fields of the assistant's message for a generated text."""
        starts_with_header = text.lstrip().startswith(("<|", "to="))
        if has_channels(self._sources[DEFAULT]) and starts_with_header and has_channels(text):
            return split_channels(text)
        return {"content": text}

    def has_markup(self, reply: str) -> bool:
        """Whether a reply's text gives its own structure, such as where its reasoning ends."""
        return bool(_THINK_TAG.search(reply)) or any(spelling in reply for spelling in self._tokenizer.markup.values())

    def _normalized(self, message: Message, parts: bool) -> Message:
        content = message.get("content")
        if isinstance(content, list | tuple) and not parts and not holds_data(message):
            text = joined_text(content)
            are_text_parts = all(isinstance(part, Mapping) and part.get("type") == "text" for part in content)
            if not self._reads_parts(message["role"]) or not are_text_parts:
                message["content"] = text
        if message["role"] == "assistant" and isinstance(message.get("content"), str):
            message |= self.reply_fields(message["content"])
        return with_reasoning_aliases(message)

    def _inputs(
        self, messages: list[Message], options: TemplateOptions, escape: Callable[[str], str]
    ) -> dict[str, Any]:
        """The template's variables, in copies whose texts are escaped."""

        def text(value: str) -> str:
            self._tokenizer.refuse_oversize(value, self._context_length)
            return escape(value)

        copies = plain_data(messages, text)
        for message, copy in zip(messages, copies, strict=True):
            for name in ("content", *REASONING_FIELDS):
                if message["role"] == "assistant" and name in message:
                    copy[name] = plain_data(message[name], self.escaper.escape_reply)
        variables = {name: plain_data(value, text) for name, value in options.variables.items()}
        return {**variables, "messages": copies, "tools": plain_data(options.tools, text)}

    def _rendered(self, name: str, inputs: dict[str, Any], options: TemplateOptions) -> str:
        """With continue_final_message, the text is cut off where the last message's text ends."""
        inputs = inputs | {"add_generation_prompt": options.add_generation_prompt}
        if not options.continue_final_message:
            return self._run_with_calls(name, inputs)
        *earlier, last = inputs["messages"]
        opened, words = _left_open(last)
        rendered = self._run_with_calls(name, inputs | {"messages": [*earlier, opened]})
        head, found, tail = rendered.rpartition(_OPEN_END)
        if not found or words.strip() not in rendered:
            raise InputError(
                "The last message cannot be continued, because the model's chat template leaves it out or changes it. "
                "Prepare the messages before it, and append its text to the sequence."
            )
        return head if tail.startswith(" ") else head.rstrip()  # a template that trims would trim this end too

    def _run_with_calls(self, name: str, inputs: dict[str, Any]) -> str:
        """A message that only calls tools has no content, which some templates need stated as None, and some as ""."""
        messages = inputs["messages"]
        try:
            return self._run(name, inputs)
        except ModelError as error:
            if all("content" in message for message in messages):
                raise
            for nothing in (None, ""):
                filled = [{"content": nothing, **each} if each.get("tool_calls") else each for each in messages]
                with contextlib.suppress(ModelError):
                    return self._run(name, inputs | {"messages": filled})
            raise InputError(f"{error} A message has no 'content': give it one, if only \"\".") from error

    def _run(self, name: str, inputs: dict[str, Any]) -> str:
        if name not in self._compiled:
            self._compiled[name] = compiled(self._sources[name], self._title)
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            text: str = self._compiled[name].render(self._tokenizer.config.named | defaults | inputs)
        except GenloopError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(f"The chat template of {self._title} failed on these messages: {error}.") from error
        return text

    def _reply_header(self) -> str:
        """The plain text that comes just before a reply, such as "[/INST]". It is "" if an added token does."""
        question = secret_digits()
        ending = self._probe(("user", question), add_generation_prompt=True).partition(question)[2]
        header = any_of(self._tokenizer.added.values()).split(ending)[-1].lstrip()
        return header if any(character.isalpha() for character in header) else ""

    def _probe(self, *turns: tuple[str, Any], add_generation_prompt: bool = False) -> str:
        """What the template makes of these roles and contents, or "" if it does not take them."""
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            inputs = {"messages": messages, "add_generation_prompt": add_generation_prompt}
            return self._run(DEFAULT, inputs) if self.exists else ""
        except GenloopError:
            return ""

    def _reads_parts(self, role: str) -> bool:
        """Whether the template shows a list of text parts as text. The others get them joined."""
        if role not in self._takes_parts:
            turns = [("user", "a"), ("assistant", "b"), ("user", "c")]
            if role == "system":
                turns.insert(0, (role, "s"))
            as_parts = [(who, [{"type": "text", "text": text}] if who == role else text) for who, text in turns]
            if as_parts == turns:  # the sample has no turn of this role
                self._takes_parts[role] = False
            else:
                shown = self._probe(*as_parts)
                self._takes_parts[role] = shown != "" and shown == self._probe(*turns)
        return self._takes_parts[role]

    def _new_escaper(self) -> MarkerEscaper:
        """The markers are the control tokens, and the other added tokens that the template can write."""
        tokenizer = self._tokenizer
        others = {token: text for token, text in tokenizer.added.items() if token not in tokenizer.control}
        if not others and not tokenizer.markup:
            return MarkerEscaper(tokenizer, tokenizer.control, ())
        reply = secret_digits()
        question = secret_digits()
        dialogue = [("user", "a"), ("assistant", reply), ("user", question)]
        shown = self._probe(*dialogue)
        between_turns = shown.partition(reply)[2].partition(question)[0] + "".join(tokenizer.config.ends)
        # The sources alone are not enough, since a template may build a marker from a role's name.
        writable = [
            *self._sources.values(),
            shown,
            between_turns,
            self._probe(("system", "s"), *dialogue),
            self._probe(*dialogue[:2], ("tool", "t")),
            *tokenizer.config.named.values(),
        ]
        written = "\0".join(writable)
        markers = {*tokenizer.control, *self._reserved}
        for token, text in others.items():
            if _MARKER_SHAPE.fullmatch(text) or (text in written and not _is_prose(text)):
                markers.add(token)
        # A reply may hold its own markup, but nothing that would end its turn or begin the next.
        in_replies = {token for token, text in (others | tokenizer.markup).items() if text not in between_turns}
        return MarkerEscaper(tokenizer, markers, in_replies - self._reserved)


def _is_prose(spelling: str) -> bool:
    """Some vocabularies list words, signs and runs of whitespace as added tokens."""
    return len(spelling.strip()) < 2 or spelling.strip().isalnum()


def _left_open(message: Message) -> tuple[Message, str]:
    """Returns a copy of the message with `_OPEN_END` and a space after its last text, and that text itself."""
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": f"{content}{_OPEN_END} "}, content
    parts = list(content) if isinstance(content, list | tuple) else []
    for index in reversed(range(len(parts))):
        text = parts[index].get("text") if isinstance(parts[index], dict) else None
        if isinstance(text, str):
            parts[index] = parts[index] | {"text": f"{text}{_OPEN_END} "}
            return message | {"content": parts}, text
    raise InputError("continue_final_message is set, but the last message has no text in its 'content' to continue.")
