"""Picks one of several exports by the words in their folder names, such as `cpu_and_mobile/cpu-int4-rtn-block-32`."""

import itertools
import re
from collections.abc import Collection

from genloop.converter.forms import PRECISIONS
from genloop.errors import ModelError

_DEVICE_WORDS = {"cpu", "cuda", "gpu", "dml", "webgpu", "web", "qnn", "npu", "openvino", "vitisai", "trt"}
_SYNONYMS = {"directml": "dml"}


def _words(folder: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", folder.lower())]


def model_name(folder: str) -> list[str]:
    """The words before the first device or precision: `llama/cpu-int4-awq` is a variant of "llama"."""
    leading = itertools.takewhile(lambda word: word not in _DEVICE_WORDS and word not in PRECISIONS, _words(folder))
    return [word for word in leading if word != "onnx"]


def _fits(folder: str, device: str, precision: str | None) -> bool:
    """Whether it is not named for another device or precision."""
    devices = _DEVICE_WORDS.intersection(_words(folder))
    precisions = set(PRECISIONS).intersection(_words(folder))
    fits_device = not devices or device in devices or (devices == {"gpu"} and device != "cpu")
    fits_precision = not precision or not precisions or precision in precisions
    return fits_device and fits_precision


def _rank(folder: str, device: str) -> tuple[bool, int, bool]:
    """Lower is better: named for the device, then by the order of PRECISIONS, then with int8 activations."""
    words = _words(folder)
    order = next((index for index, name in enumerate(PRECISIONS) if name in words), len(PRECISIONS))
    return device not in words, order, "acc-level-4" not in folder


def pick_variant(folders: Collection[str], device: str, precision: str | None) -> str | None:
    """The best folder that fits. See `rivals` for whether it is the only one."""
    fitting = sorted(folder for folder in folders if _fits(folder, device, precision))
    return min(fitting, key=lambda folder: _rank(folder, device), default=None)


def rivals(picked: str, folders: Collection[str], device: str, precision: str | None) -> list[str]:
    """The other folders that may be meant as well: they fit, and rank the same or are named for another model."""
    found = []
    for folder in folders:
        is_nested = f"{folder}/".startswith(f"{picked}/") or picked.startswith(f"{folder}/")
        is_tied = _rank(folder, device) == _rank(picked, device) or model_name(folder) != model_name(picked)
        if is_tied and not is_nested and _fits(folder, device, precision):
            found.append(folder)
    return found


def no_variant(source: object, folders: Collection[str], device: str, precision: str | None) -> ModelError:
    return ModelError(
        f"{source} has no {precision + ' ' if precision else ''}export for {device}. "
        f"It has: {', '.join(sorted(folders))}. Choose another precision, or pass one of those as subfolder=."
    )
