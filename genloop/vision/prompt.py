"""From messages to text with a slot for each image, and from such text to ids."""

import functools
import os
import re
from typing import Any

from genloop.errors import InputError, ModelError
from genloop.text.messages import Message
from genloop.text.template import ChatTemplate, TemplateOptions
from genloop.vision.families.base import Family
from genloop.vision.messages import has_parts


class Prompter:
    """Slots are marked by a secret, so nothing that is typed in a message can be one."""

    def __init__(self, template: ChatTemplate, family: Family) -> None:
        self._template, self._family, self._tokenizer = template, family, family.tokenizer
        self._mark = f"\ue001{os.urandom(8).hex()}"
        self._slot = re.compile(f"{self._mark}:[0-9a-f]+\ue001")
        template.reserve(family.token_id)  # some tokenizers do not count the image token as a control token

    def render(self, messages: list[Message], keys: list[str], options: TemplateOptions) -> str:
        """`messages` have lists of parts. A slot holds its image's key, so equal texts mean equal images."""
        self._template.require()
        spelling = self._family.token if self._takes_parts else f"{self._mark}?"
        shown = [self._shown(message, spelling) if has_parts(message) else message for message in messages]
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
        ids = self._template.encode(text, continuation=continuation)
        bos = self._tokenizer.bos
        return ids if continuation or ids[: len(bos)] == bos else bos + ids

    def _shown(self, message: Message, spelling: str) -> Message:
        merged: list[dict[str, Any]] = []
        for part in message["content"]:  # else a control token could be spelt across two parts
            if merged and "text" in part and "text" in merged[-1]:
                part = part | {"text": merged.pop()["text"] + part["text"]}
            merged.append(part)
        if self._takes_parts:
            return message | {"content": merged}
        return message | {"content": "".join(part.get("text", spelling + self._family.after_image) for part in merged)}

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
