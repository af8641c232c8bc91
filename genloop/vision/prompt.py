"""From messages to text with a slot for each image, and from such text to ids."""

import functools
import os
import re
from typing import Any

from genloop.errors import InputError, ModelError
from genloop.text.template import ChatTemplate, Message, TemplateOptions
from genloop.vision.families.base import Family


class Prompter:
    """Slots are marked by a secret, so nothing that is typed in a message can be one."""

    def __init__(self, template: ChatTemplate, family: Family) -> None:
        self._template, self._family, self._tokenizer = template, family, family.tokenizer
        self._mark = f"\ue001{os.urandom(8).hex()}"
        self._slot = re.compile(f"{self._mark}:[0-9a-f]+\ue001")
        self._break = f"{self._mark}|"

    def render(self, messages: list[Message], keys: list[str], options: TemplateOptions) -> str:
        """`messages` have lists of parts. A slot holds its image's key, so equal texts mean equal images."""
        self._template.require()
        spelling = self._family.token if self._takes_parts else f"{self._mark}?"
        contents = [self._content(message["content"], spelling) for message in messages]
        shown = [message | {"content": content} for message, content in zip(messages, contents, strict=True)]
        first, *others = self._template.render(shown, options, parts=self._takes_parts).split(spelling)
        if len(others) != len(keys):
            raise InputError(
                f"The messages hold {len(keys)} image(s), but the model's chat template shows {len(others)}. "
                "Put the images in user messages."
            )
        return first + "".join(f"{self._mark}:{key}\ue001{text}" for key, text in zip(keys, others, strict=True))

    def between_slots(self, text: str) -> list[str]:
        return self._slot.split(text)

    def encode(self, text: str, continuation: bool) -> list[int]:
        """A text that continues none starts with BOS once, as processors leave that to the tokenizer."""
        first, *others = text.split(self._break)
        ids, bos = self._template.encode(first, continuation=continuation), self._tokenizer.bos
        ids = ids if continuation or ids[: len(bos)] == bos else bos + ids
        return ids + [token for other in others for token in self._template.encode(other, continuation=True)]

    def _content(self, parts: list[dict[str, Any]] | None, spelling: str) -> Any:
        if parts is None:
            return None
        merged: list[dict[str, Any]] = []
        for part in parts:  # else a control token could be spelt across two parts
            if merged and "text" in part and "text" in merged[-1]:
                part = part | {"text": merged.pop()["text"] + part["text"]}
            merged.append(part)
        merged = [part | {"text": self._plain(part["text"])} if "text" in part else part for part in merged]
        if self._takes_parts:
            return merged
        return "".join(part.get("text", spelling + self._family.after_image) for part in merged)

    def _plain(self, text: str) -> str:
        """The template shields control tokens, but some tokenizers do not count the image token as one."""
        token = self._family.token
        is_control = self._family.token_id in self._tokenizer.control
        return text if is_control else text.replace(token, token[0] + self._break + token[1:])

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether the template places images itself."""

        def shown(images: int) -> int:
            content = [{"type": "image"}] * images + [{"type": "text", "text": "probe"}]
            return self._template.render([{"role": "user", "content": content}], parts=True).count(self._family.token)

        try:
            return shown(1) > shown(0)
        except (ModelError, InputError):
            return False
