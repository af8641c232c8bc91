"""A vision model's way from messages with images to `Inputs`, and from inputs to spans of features.

`render` gives the prompt's text with a marker for each image. `encode` turns that into ids and pixel tensors, which
the caller may edit. `encode_images` runs the vision stage when such inputs are appended to a sequence.
"""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.content import Inputs
from genloop.core.self_check import checked_stage
from genloop.errors import ContextLengthError, InputError, ModelError
from genloop.executor.conditioning import ImageSpan
from genloop.loading.session import Settings
from genloop.loading.stages import open_stage
from genloop.manifest import Manifest
from genloop.runtime.device import Device
from genloop.runtime.stage import Stage
from genloop.text.messages import Message, Messages
from genloop.text.template import PLAIN, ChatTemplate, TemplateOptions
from genloop.text.tokenizer import Tokenizer
from genloop.vision.encoder import ImageEncoder, LruCache, feature_rows
from genloop.vision.families import FAMILIES
from genloop.vision.families.base import Family, TiledImage, count_mismatch
from genloop.vision.images import Snapshot, as_array, snapshot
from genloop.vision.messages import IMAGE_OPTIONS, ImageOptions, has_parts, image_options, separate_images
from genloop.vision.settings import ImageSettings

TILE_BYTES = 128 << 20  # of prepared images, kept for the next question about them


@dataclass(frozen=True)
class Picture:
    """An image with its options. It is decoded and tiled only when its tensors are needed."""

    image: Snapshot
    options: ImageOptions

    @property
    def key(self) -> str:
        return f"{self.image.key}{self.options.max_tiles or 0:08x}{self.options.resolution or 0:04x}"


class Vision:
    """A loaded model's image processor and vision stage. Threads may share it."""

    options = IMAGE_OPTIONS

    def __init__(
        self, manifest: Manifest, device: Device, settings: Settings, tokenizer: Tokenizer, template: ChatTemplate
    ) -> None:
        if manifest.family not in FAMILIES:
            raise ModelError(
                f"{manifest.folder} has a vision stage, but images cannot be prepared for the model type "
                f"{manifest.family!r}. The supported types are {', '.join(FAMILIES)}."
            )
        image_settings = ImageSettings(manifest)
        family_of = functools.partial(FAMILIES[manifest.family], image_settings, tokenizer)
        open_on = functools.partial(open_stage, "vision", manifest, settings=settings, edit=feature_rows)

        def probe(stage: Stage) -> list[NDArray[np.float32]]:
            return _probe(family_of(ImageEncoder(stage)), template)

        self.stage = checked_stage(open_on, device, probe)
        self._context_length = manifest.context_length
        self._encoder = ImageEncoder(self.stage)
        self._family = family_of(self._encoder)
        self._renderer = PromptRenderer(template, self._family)
        self._tile_cache = LruCache[TiledImage](TILE_BYTES, lambda image: image.pixels.nbytes)

    def forget_images(self) -> None:
        self._tile_cache.clear()
        self._encoder.forget_images()

    def prepare(self, messages: Messages, images: Any, template: TemplateOptions, **options: Any) -> Inputs:
        text, pictures = self.render(messages, images, template, **options)
        return self.encode(text, pictures)

    def render(
        self, messages: Messages, images: Any = None, template: TemplateOptions = PLAIN, **options: Any
    ) -> tuple[str, list[Picture]]:
        """The conversation's text up to the reply, with a marker for each picture, and the pictures."""
        image_options(options)  # checks them even if there is no image
        messages, image_parts = separate_images(messages, images)
        pictures = []
        for number, part in enumerate(image_parts, 1):
            image = snapshot(part["image"], f"Image {number}")
            own_options = {name: part[name] for name in IMAGE_OPTIONS if part.get(name) is not None}
            pictures.append(Picture(image, image_options(options | own_options)))
        text = self._renderer.render(messages, [picture.key for picture in pictures], template)
        return text, pictures

    def encode(self, text: str, pictures: Sequence[Picture], continuation: bool = False) -> Inputs:
        """The ids and pixel tensors of rendered text, or of a tail of it. `pictures` are those in that text."""
        family = self._family
        images: list[TiledImage] = []
        image_tokens = 0
        for picture in pictures:
            image = self._preprocess(picture)
            images.append(image)
            image_tokens += family.image_tokens(image)
            self._refuse_too_long(image_tokens, f"The first {len(images)} image(s) take")
        texts = self._renderer.split_at_images(text)
        ids = family.input_ids(texts, images, self._renderer.encode, continuation)
        tensors = family.tensors(images, ids) if images else {}
        return Inputs(input_ids=ids[None], **tensors)

    def count_pictures(self, text: str) -> int:
        """How many images some rendered text holds."""
        return len(self._renderer.split_at_images(text)) - 1

    def encode_images(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], list[ImageSpan]]:
        """Returns the inputs without those of the vision stage, and each image's features and positions."""
        rest = dict(inputs)
        if "input_ids" not in rest:
            raise InputError("The inputs have no 'input_ids'.")
        rest.pop("mm_token_type_ids", None)  # it only marks the image tokens, which the ids do too
        ids = _one_row(rest["input_ids"])
        self._refuse_too_long(len(ids), "These inputs have")
        spans = []
        for image in self._family.extract_images(rest, ids):
            key, features = self._encoder.encode(image.feeds)
            if not self._family.cross_attends and features.shape[0] != len(image.positions):
                raise count_mismatch(
                    len(image.positions), features.shape[0], "the vision stage made these of one image"
                )
            spans.append(ImageSpan(key, image.positions, features))
        return rest | {"input_ids": ids[None]}, spans

    def _preprocess(self, picture: Picture) -> TiledImage:
        return self._tile_cache.get(picture.key, lambda: self._family.preprocess(picture.image.rgb(), picture.options))

    def _refuse_too_long(self, tokens: int, subject: str) -> None:
        if 0 < self._context_length < tokens:
            raise ContextLengthError(
                f"{subject} {tokens} tokens, past the context length of {self._context_length}. "
                "Use fewer images, or make them smaller with max_tiles or resolution."
            )


def _probe(family: Family, template: ChatTemplate) -> list[NDArray[np.float32]]:
    """For the self-check: the features of a made-up picture, as one row."""
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    image = family.preprocess(snapshot(noise, "The probe").rgb(), ImageOptions(max_tiles=2))
    ids = family.input_ids(["", ""], [image], PromptRenderer(template, family).encode, False)
    placed = family.extract_images(family.tensors([image], ids), ids)
    _, features = family.encoder.encode(placed[0].feeds)
    return [family.encoder.stage.device.download(features).reshape(1, -1)]


def _one_row(value: Any) -> NDArray[Any]:
    """A flat copy of input_ids. Their range is checked later, by the sequence."""
    ids = as_array("input_ids", value)
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(f"input_ids must be integers, not {ids.dtype}.")
    if ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) != 1):
        raise InputError(f"input_ids must be one row, not of shape {list(ids.shape)}. Use a sequence for each row.")
    return ids.astype(np.uint64 if ids.dtype == np.uint64 else np.int64).ravel()


class PromptRenderer:
    """Renders messages as text with a marker for each image, and encodes the text between the markers.

    A marker holds a random secret, so nothing that is typed in a message can be one.
    """

    def __init__(self, template: ChatTemplate, family: Family) -> None:
        self._template = template
        self._family = family
        self._secret = f"\ue001{os.urandom(8).hex()}"
        self._marker = re.compile(f"{self._secret}:[0-9a-f]+\ue001")
        template.reserve(family.token_id)  # some tokenizers do not count the image token as a control token

    def render(self, messages: list[Message], keys: list[str], options: TemplateOptions) -> str:
        """`messages` have lists of parts. A marker holds its image's key, so equal texts mean equal images."""
        self._template.require()
        # What the template's output has in each image's place.
        stand_in = self._family.token if self._takes_parts else f"{self._secret}?"
        shown = [self._for_template(message, stand_in) if has_parts(message) else message for message in messages]
        rendered = self._template.render(shown, options, parts=self._takes_parts)
        first, *others = rendered.split(stand_in)
        if len(others) != len(keys):
            raise InputError(
                f"The messages hold {len(keys)} image(s), but the model's chat template shows {len(others)}. "
                "Put the images in user messages."
            )
        return first + "".join(f"{self._secret}:{key}\ue001{text}" for key, text in zip(keys, others, strict=True))

    def split_at_images(self, text: str) -> list[str]:
        return self._marker.split(text)

    def encode(self, text: str, continuation: bool) -> list[int]:
        """Unless it is a continuation, the result starts with one BOS, as a processor in transformers gives it."""
        ids = self._template.encode(text, continuation=continuation)
        bos = self._family.tokenizer.bos
        return ids if continuation or ids[: len(bos)] == bos else bos + ids

    def _for_template(self, message: Message, stand_in: str) -> Message:
        """The message with its content as parts or as one string, whichever the template takes."""
        merged: list[dict[str, Any]] = []
        for part in message["content"]:  # neighbouring texts are joined, or a control token could be spelt across two
            if merged and "text" in part and "text" in merged[-1]:
                part = part | {"text": merged.pop()["text"] + part["text"]}
            merged.append(part)
        if self._takes_parts:
            return message | {"content": merged}
        return message | {"content": "".join(part.get("text", stand_in + self._family.after_image) for part in merged)}

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Whether the template places images itself."""

        def image_tokens_with(images: int) -> int:
            content = [{"type": "image"}] * images + [{"type": "text", "text": "probe"}]
            return self._template.render([{"role": "user", "content": content}], parts=True).count(self._family.token)

        try:
            return image_tokens_with(1) > image_tokens_with(0)
        except (ModelError, InputError):
            return False
