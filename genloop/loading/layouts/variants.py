"""Picks one of several exports by the words in their folder names, such as `cpu_and_mobile/cpu-int4-rtn-block-32`."""

import re
from collections.abc import Collection

from genloop.converter.forms import PRECISIONS
from genloop.errors import ModelError

_DEVICE_WORDS = {"cpu", "cuda", "gpu", "dml", "webgpu", "web", "qnn", "npu", "openvino", "vitisai", "trt"}
_SYNONYMS = {"directml": "dml"}


def _words(folder: str) -> set[str]:
    return {_SYNONYMS.get(word, word) for word in re.split(r"[^a-z0-9]+", folder.lower())}


def is_variant(folder: str) -> bool:
    """Whether it is named for a device or a precision."""
    return bool(_words(folder) & {*_DEVICE_WORDS, *PRECISIONS})


def pick_variant(folders: Collection[str], device: str, precision: str | None) -> str | None:
    """The best folder that is not named for another device or precision."""

    def fits(folder: str) -> bool:
        devices, precisions = _words(folder) & _DEVICE_WORDS, _words(folder) & set(PRECISIONS)
        suits = not devices or device in devices or (devices == {"gpu"} and device != "cpu")
        return suits and (not precision or not precisions or precision in precisions)

    def rank(folder: str) -> tuple[bool, int, bool, str]:
        words = _words(folder)
        order = next((index for index, name in enumerate(PRECISIONS) if name in words), len(PRECISIONS))
        return device not in words, order, "acc-level-4" not in folder, folder

    return min(filter(fits, folders), key=rank, default=None)


def no_variant(source: object, folders: Collection[str], device: str, precision: str | None) -> ModelError:
    return ModelError(
        f"{source} has no {precision + ' ' if precision else ''}export for {device}. "
        f"It has: {', '.join(sorted(folders))}. Choose another precision, or pass one of those folders."
    )
