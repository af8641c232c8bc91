"""Chat templates, rendered in a sandbox, with message content that can never become a control token."""

import datetime
import functools
import hashlib
import json
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from genloop import arguments
from genloop.errors import GenloopError, InputError, ModelError
from genloop.files import read_json, read_text
from genloop.text.tokenizer import Tokenizer

Message = dict[str, Any]
Messages = str | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class TemplateOptions:
    """What a template is given besides the messages."""

    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


PLAIN = TemplateOptions()


class ChatTemplate:
    """In rendered text, a control token's spelling inside a message stands as a placeholder, which `encode` undoes."""

    def __init__(self, folder: Path, tokenizer: Tokenizer, context_length: int, title: str) -> None:
        self._title = title
        self._tokenizer = tokenizer
        self._context_length = context_length
        self._source = _find_source(folder, tokenizer)
        self._mark = f"\ue000{os.urandom(8).hex()}:"
        self._placeholder = re.compile(f"{self._mark}([0-9a-f]+)\ue000")

    @property
    def exists(self) -> bool:
        return self._source is not None

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self._source).encode()).hexdigest()

    def require(self) -> str:
        if self._source is None:
            raise ModelError(
                f"{self._title} has no chat template. Load an instruction-tuned model, or use model.sequence."
            )
        return self._source

    def render(self, messages: Messages, options: TemplateOptions = PLAIN, *, parts: bool = False) -> str:
        """The conversation, up to where the assistant's reply begins. With `parts`, lists of parts stay lists."""
        template, shielded = self._template, self._shielded(_checked(messages, parts))
        names = [name for name in self._tokenizer.config if name.endswith("_token")]
        tokens = {name: spelling for name in names if (spelling := self._tokenizer.named_token(name))}
        if options.continue_final_message:
            shielded[-1]["content"] += self._mark
        try:
            text: str = template.render(
                tokens | self._shielded(options.variables),
                messages=shielded,
                add_generation_prompt=options.add_generation_prompt and not options.continue_final_message,
                tools=self._shielded(options.tools),
            )
        except GenloopError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ModelError(f"The chat template of {self._title} failed on these messages: {error}.") from error
        return text.rpartition(self._mark)[0] if options.continue_final_message else text

    def encode(self, text: str, *, continuation: bool = False) -> list[int]:
        """Encodes rendered text, or a tail of it."""
        tokenizer, ids = self._tokenizer, list[int]()
        spelled = tokenizer.control_pattern.findall(text)
        if self._mark not in text:
            ids = tokenizer.encode(text, continuation=continuation)
            if sum(token in tokenizer.control for token in ids) <= len(spelled):  # a normalizer made none of its own
                return ids
            ids = []
        pieces = tokenizer.control_pattern.split(text)
        for before, piece, after in zip([None, *spelled], pieces, [*spelled, None], strict=True):
            plain = self._placeholder.sub(lambda match: bytes.fromhex(match[1]).decode(), piece)
            ids += tokenizer.encode_between(before, plain, after, continuation=continuation)
            ids += [] if after is None else tokenizer.encode(after)
        return ids

    def _shielded(self, value: Any) -> Any:
        if isinstance(value, str):
            self._tokenizer.refuse_oversize(value, self._context_length)
            return self._tokenizer.control_pattern.sub(
                lambda match: f"{self._mark}{match[0].encode().hex()}\ue000", value
            )
        if isinstance(value, Mapping):
            return {self._shielded(key): self._shielded(member) for key, member in value.items()}
        return [self._shielded(member) for member in value] if isinstance(value, list | tuple) else value

    @functools.cached_property
    def _template(self) -> Any:
        from jinja2 import TemplateError
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # The dialect that transformers gives its templates. Its {% generation %} tags only matter in training.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", self.require())
        try:
            return environment.from_string(source)
        except TemplateError as error:
            raise ModelError(f"The chat template of {self._title} is not valid Jinja: {error}.") from error


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {reason}")


def _find_source(folder: Path, tokenizer: Tokenizer) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    source = read_json(folder / "chat_template.json", optional=True).get("chat_template")  # a processor's knows images
    source = source or tokenizer.config.get("chat_template")
    if isinstance(source, list):
        source = next((e.get("template") for e in source if isinstance(e, dict) and e.get("name") == "default"), None)
    return source if isinstance(source, str) else None


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and (str(part.get("type")).startswith("image") or part.get("image") is not None)


def _checked(messages: Messages, parts: bool) -> list[Message]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    checked = []
    for message in [messages] if isinstance(messages, Mapping) else arguments.items("messages", messages, "dicts"):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"A message must be a dict with a 'role' and a 'content', not {reprlib.repr(message)}.")
        content = message.get("content")
        if parts and isinstance(content, list):
            checked.append(dict(message))
            continue
        if isinstance(content, list) and any(map(_is_image, content)):
            raise InputError("A message holds an image, but this model has no vision stage. Load a vision model.")
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(f"A message's content must be a str, not {reprlib.repr(content)}.")
        checked.append({**message, "content": content})
    if not checked:
        raise InputError("There are no messages. Pass a str, or a list of dicts with a 'role' and a 'content'.")
    return checked
