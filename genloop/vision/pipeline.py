"""A model's eyes: from messages with images to `Inputs`, and from inputs to spans of features."""

import functools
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
from genloop.text.messages import Messages
from genloop.text.template import PLAIN, ChatTemplate, TemplateOptions
from genloop.text.tokenizer import Tokenizer
from genloop.vision.arrays import as_array
from genloop.vision.encoder import Encoder, feature_rows
from genloop.vision.families import FAMILIES
from genloop.vision.families.base import Family, Tiled, miscount
from genloop.vision.images import Snapshot, snapshot
from genloop.vision.messages import with_parts
from genloop.vision.options import IMAGE_OPTIONS, ImageOptions, image_options
from genloop.vision.prompt import Prompter
from genloop.vision.recent import Recent
from genloop.vision.settings import ImageSettings

TILE_BYTES = 128 << 20  # of prepared images, kept for the next question about them


@dataclass(frozen=True)
class Picture:
    """An image with its options. It is decoded and cut only when its tensors are needed."""

    image: Snapshot
    options: ImageOptions

    @property
    def key(self) -> str:
        return f"{self.image.key}{self.options.max_tiles or 0:08x}{self.options.resolution or 0:04x}"


class Vision:
    """Threads may share it."""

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
        self.stage = checked_stage(open_on, device, lambda stage: _probe(family_of(Encoder(stage)), template))
        self._context_length = manifest.context_length
        self._encoder = Encoder(self.stage)
        self._family = family_of(self._encoder)
        self._prompter = Prompter(template, self._family)
        self._tiled = Recent[Tiled](TILE_BYTES, lambda image: image.pixels.nbytes)

    def prepare(self, messages: Messages, images: Any, template: TemplateOptions, **options: Any) -> Inputs:
        return self.encode(*self.render(messages, images, template, **options))

    def render(
        self, messages: Messages, images: Any = None, template: TemplateOptions = PLAIN, **options: Any
    ) -> tuple[str, list[Picture]]:
        """The conversation up to the reply, with a slot for each picture."""
        image_options(options)  # also where there is no image
        (listed, parts), pictures = with_parts(messages, images), []
        for number, part in enumerate(parts, 1):
            own = {name: part[name] for name in IMAGE_OPTIONS if part.get(name) is not None}
            pictures.append(Picture(snapshot(part["image"], f"Image {number}"), image_options(options | own)))
        return self._prompter.render(listed, [picture.key for picture in pictures], template), pictures

    def encode(self, text: str, pictures: Sequence[Picture], continuation: bool = False) -> Inputs:
        """Rendered text, or a tail of it, and the pictures in that."""
        family, images, tokens = self._family, list[Tiled](), 0
        for picture in pictures:
            images.append(self._cut(picture))
            tokens += family.image_tokens(images[-1])
            self._refuse_oversize(tokens, f"The first {len(images)} image(s) take")
        ids = family.ids(self._prompter.between_slots(text), images, self._prompter.encode, continuation)
        return Inputs(input_ids=ids[None], **(family.tensors(images, ids) if images else {}))

    def count_pictures(self, text: str) -> int:
        """In rendered text."""
        return len(self._prompter.between_slots(text)) - 1

    def split(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], list[ImageSpan]]:
        """Encodes the images. The rest has the ids, and whatever does not belong to the vision stage."""
        rest = dict(inputs)
        if "input_ids" not in rest:
            raise InputError("The inputs have no 'input_ids'.")
        rest.pop("mm_token_type_ids", None)  # marks the image tokens once more
        ids = _one_row(rest["input_ids"])
        self._refuse_oversize(len(ids), "These inputs have")
        images, spans = self._family.take(rest, ids), []
        for image in images:
            key, features = self._encoder.encode(image.feeds)
            if not self._family.cross_attends and features.shape[0] != len(image.positions):
                raise miscount(len(image.positions), features.shape[0], "the vision stage made these of one image")
            spans.append(ImageSpan(key, image.positions, features))
        return rest | {"input_ids": ids[None]}, spans

    def _cut(self, picture: Picture) -> Tiled:
        return self._tiled.get(picture.key, lambda: self._family.cut(picture.image.rgb(), picture.options))

    def _refuse_oversize(self, tokens: int, subject: str) -> None:
        if 0 < self._context_length < tokens:
            raise ContextLengthError(
                f"{subject} {tokens} tokens, past the context length of {self._context_length}. "
                "Use fewer images, or make them smaller with max_tiles or resolution."
            )


def _probe(family: Family, template: ChatTemplate) -> list[NDArray[np.float32]]:
    """The features of a made-up picture, as one row."""
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    image = family.cut(snapshot(noise, "The probe").rgb(), ImageOptions(max_tiles=2))
    ids = family.ids(["", ""], [image], Prompter(template, family).encode, False)
    _, features = family.encoder.encode(family.take(family.tensors([image], ids), ids)[0].feeds)
    return [family.encoder.stage.device.download(features).reshape(1, -1)]


def _one_row(value: Any) -> NDArray[Any]:
    """A flat copy. The sequence checks the range."""
    ids = as_array("input_ids", value)
    if ids.size and ids.dtype.kind not in "iu":
        raise InputError(f"input_ids must be integers, not {ids.dtype}.")
    if ids.ndim not in (1, 2) or (ids.ndim == 2 and len(ids) != 1):
        raise InputError(f"input_ids must be one row, not of shape {list(ids.shape)}. Use a sequence for each row.")
    return ids.astype(np.uint64 if ids.dtype == np.uint64 else np.int64).ravel()
