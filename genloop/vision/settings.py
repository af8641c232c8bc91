"""How a folder wants its images prepared, from whichever of its configs says so."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genloop.errors import ModelError
from genloop.manifest import Manifest

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_GENAI_NAMES = {"mean": "image_mean", "std": "image_std", "rescale_factor": "rescale_factor", "num_crops": "num_crops"}


class ImageSettings:
    """The merged settings, under the names that transformers uses. Each is checked when it is asked for."""

    def __init__(self, manifest: Manifest) -> None:
        self._folder = manifest.folder
        configs = manifest.media_configs
        processor = configs["processor_config.json"]
        sources = [  # a later one overrules
            _section(configs["genai_config.json"], "model"),
            configs["config.json"],
            _genai_transforms(configs["image_processor.json"]),
            _genai_transforms(processor),
            configs["preprocessor_config.json"],
            processor,
            _section(processor, "image_processor"),
        ]
        self._values = {name: value for source in sources for name, value in source.items() if value is not None}

    def get(self, name: str, default: Any = None) -> Any:
        """A dotted name reaches into a section."""
        value: Any = self._values
        for part in name.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def text(self, name: str, default: str) -> str:
        value = self.get(name, default)
        if not isinstance(value, str):
            raise self._invalid(name, "a string")
        return value

    def count(self, name: str, default: int = 0) -> int:
        value = self.get(name)
        if value is not None and (type(value) is not int or not 0 < value <= 1 << 16):
            raise self._invalid(name, "a positive integer")
        return default if value is None else int(value)

    def resampling(self, default: Image.Resampling) -> Image.Resampling:
        try:
            return Image.Resampling(self.get("resample", default))
        except ValueError as error:
            raise self._invalid("resample", "one of Pillow's filters, 0 to 5") from error

    def normalization_table(self, mean: tuple[float, ...], std: tuple[float, ...]) -> NDArray[np.float32]:
        """`[3, 256]`: what the encoder is given for each 8-bit level of each channel."""
        levels = np.tile(np.arange(256.0), (3, 1))
        if self.get("do_rescale", True):
            levels *= self._channels("rescale_factor", 1 / 255, positive=True)
        scaled = levels.astype(np.float32)
        if self.get("do_normalize", True):
            scaled -= self._channels("image_mean", mean).astype(np.float32)
            scaled /= self._channels("image_std", std, positive=True).astype(np.float32)
        return scaled

    def _channels(self, name: str, default: Any, *, positive: bool = False) -> NDArray[np.float64]:
        """`[3, 1]`: a setting that has one number for all channels, or one for each."""
        rule = f"one or three {'positive ' if positive else ''}numbers"
        try:
            values = np.broadcast_to(np.asarray(self.get(name, default), np.float64), 3)
        except (ValueError, TypeError) as error:
            raise self._invalid(name, rule) from error
        if not np.isfinite(values).all() or (positive and values.min() <= 0):
            raise self._invalid(name, rule)
        return values[:, None]

    def _invalid(self, name: str, rule: str) -> ModelError:
        return ModelError(
            f"In the image settings of {self._folder}, {name} must be {rule}, not {self.get(name)!r}. "
            "Copy preprocessor_config.json and processor_config.json there from the original model."
        )


def _section(config: Any, name: str) -> dict[str, Any]:
    value = config.get(name) if isinstance(config, dict) else None
    return value if isinstance(value, dict) else {}


def _genai_transforms(config: dict[str, Any]) -> dict[str, Any]:
    """The settings in onnxruntime-genai's list of operations, under transformers' names."""
    transforms = _section(config, "processor").get("transforms")
    if not isinstance(transforms, list):
        return {}
    steps = [_section(_section(step, "operation"), "attrs") for step in transforms]
    return {ours: step[theirs] for step in steps for theirs, ours in _GENAI_NAMES.items() if theirs in step}
