"""A sequence as one safetensors file. docs/formats.md describes it."""

import json
import os
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from genloop.core.conditioning_builder import ConditioningBuilder
from genloop.core.content import token_ids
from genloop.core.context import Context
from genloop.core.fingerprint import Fingerprint
from genloop.core.logits import next_logits
from genloop.core.state import CheckedContent, SequenceState
from genloop.errors import InputError, ModelError
from genloop.executor.conditioning import IMAGE_MASK, Conditioning, ImageSpan, array_digest
from genloop.runtime.device import Device
from genloop.storage.atomic import patiently, replacing
from genloop.storage.files import require_file

FORMAT = "genloop.sequence"
VERSION = "2"
_READABLE_VERSIONS = ("1", VERSION)  # version 1 has only tokens and a cache
_FACTS = "given"  # the tensor that holds JSON about the conditioning
_GROUPS = ("cache.", "source.", "inputs.", "rows.")  # prefixes of tensors' names
_MAX_HEADER = 1 << 24  # bytes

Tensors = dict[str, NDArray[Any]]


def save(context: Context, state: SequenceState, path: Path, fingerprint: Fingerprint) -> None:
    metadata = {"format": FORMAT, "version": VERSION, "model": fingerprint.model, "cache": fingerprint.cache}
    context.require_open(state)
    if state.length:
        next_logits(context, state)  # so that every token is cached
    tensors: Tensors = {"tokens": state.history()}
    for index, part in enumerate(context.download(state)):
        tensors[f"cache.{index}"] = part.view(np.uint8)
    for name, array in _conditioning_tensors(context, state).items():
        tensors[name] = np.asarray(array, np.float32 if array.dtype.name == "bfloat16" else None, order="C")
    context.require_running()  # if another thread has closed the model, the state has lost its conditioning
    try:
        with replacing(path) as partial:
            if path.exists() and not _may_be_replaced(path):
                raise ModelError(f"Cannot write {path}: it is not a saved sequence. Choose another name, or remove it.")
            save_file(tensors, partial, metadata | {"checksum": _checksum(tensors)})
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"Cannot write {path}: {cause}. Choose another path.") from error


def restore(
    conditioning_builder: ConditioningBuilder, path: Path, fingerprint: Fingerprint, adapter: Any, callbacks: Any
) -> SequenceState:
    """`adapter` is where the saved adapter is now, or None. `callbacks` are the inputs that no file can hold."""
    context = conditioning_builder.context
    saved = _SavedSequence(path, fingerprint)
    state = context.new_state(saved.conditioning(conditioning_builder, adapter, callbacks), saved.outputs)
    saved.fill(context, state)
    return state


def _may_be_replaced(path: Path) -> bool:
    """A saved sequence, even one that is cut short, or an empty file such as `tempfile` makes."""
    with path.open("rb") as file:
        header_size = file.read(8)
        header = file.read(min(int.from_bytes(header_size, "little"), _MAX_HEADER))
    try:
        return not header_size or json.loads(header)["__metadata__"]["format"] == FORMAT
    except (ValueError, KeyError, TypeError, RecursionError):
        return False


def _conditioning_tensors(context: Context, state: SequenceState) -> Tensors:
    conditioning = state.conditioning
    adapter = conditioning.adapter
    facts = {
        "adapter": {"path": str(adapter.path), "digest": adapter.digest} if adapter else None,
        "callbacks": [name for name, value in conditioning.inputs.items() if callable(value)],
        "outputs": state.watched_outputs,
        "images": [image.key for image in conditioning.images],
    }
    tensors: Tensors = {_FACTS: np.frombuffer(json.dumps(facts).encode(), np.uint8)}
    if conditioning.encoder_output:
        tensors |= {f"source.{name}": array for name, array in conditioning.encoder_output.source.items()}
    for name, value in conditioning.inputs.items():
        if not callable(value):
            tensors[f"inputs.{name}"] = context.io.as_declared(name, value)
    for name, rows in conditioning.token_inputs.items():
        tensors[f"rows.{name}"] = context.io.as_declared(name, rows)
    for index, image in enumerate(conditioning.images):
        tensors[f"positions.{index}"] = image.positions
        tensors[f"features.{index}"] = context.decoder.stage.device.download(image.features)
    return tensors


class _SavedSequence:
    """A file that has been read and checked."""

    def __init__(self, path: Path, fingerprint: Fingerprint) -> None:
        self._path = path
        self._tensors, metadata = _read(path, fingerprint)
        self._is_cache_usable = metadata.get("cache") == fingerprint.cache
        try:
            facts = json.loads(self._tensors[_FACTS].tobytes()) if _FACTS in self._tensors else {}
            adapter = facts.get("adapter")
            self._adapter_path = str(adapter["path"]) if adapter else None
            self._adapter_digest = str(adapter["digest"]) if adapter else None
            self._callback_names = [str(name) for name in facts.get("callbacks", ())]
            self._image_keys = [str(key) for key in facts.get("images", ())]
            self.outputs = [str(name) for name in facts.get("outputs", ())]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise _damaged(path, f"its tensor {_FACTS!r} is malformed ({error})") from error
        if not all(key.isascii() for key in self._image_keys):
            raise _damaged(path, "the key of an image is not a digest")
        self._check_names()

    def conditioning(self, conditioning_builder: ConditioningBuilder, adapter: Any, callbacks: Any) -> Conditioning:
        if not isinstance(callbacks, Mapping | None) or set(callbacks or ()) != set(self._callback_names):
            names = ", ".join(self._callback_names) or "there are none"
            raise InputError(f"inputs must hold the callbacks that {self._path} was saved with, and no more: {names}.")
        if adapter is None:
            adapter = self._adapter_path
            if adapter and not os.path.lexists(adapter):
                raise ModelError(
                    f"{self._path} needs the adapter that was in {adapter}. Say where it is now, with adapter=."
                )
        inputs = {**self._group("inputs"), **(callbacks or {})}
        conditioning = conditioning_builder.make(adapter, inputs or None, self._group("source") or None)
        digest = conditioning.adapter.digest if conditioning.adapter else None
        if digest != self._adapter_digest:
            was = f"another adapter than is now in {adapter}" if self._adapter_digest else "no adapter"
            raise ModelError(f"{self._path} was saved with {was}. Restore it as it was saved.")
        return conditioning

    def fill(self, context: Context, state: SequenceState) -> None:
        """Gives an empty state the tokens, and the cache if it can be used. Otherwise they are computed when needed."""
        device = context.decoder.stage.device
        try:
            ids = token_ids(self._tensors["tokens"], context.vocab_size)
            token_inputs = {name: context.io.tokens_first(name, array) for name, array in self._group("rows").items()}
            images = tuple(self._image(index, device, len(ids)) for index in range(len(self._image_keys)))
            content = CheckedContent(ids, images, token_inputs)
            if not _fits(content, context):
                raise _damaged(self._path, "its images and further inputs do not fit each other, or this model")
            state.extend(content)
        except (InputError, KeyError) as error:
            raise ModelError(f"{self._path} does not fit this model. {error}") from error
        cache = self._group("cache")
        if self._is_cache_usable and (cache or images) and context.reuses_prefixes(state):
            context.isolate(state)  # anyone can write a file, so no other sequence trusts what comes of this one
        if cache and self._is_cache_usable and not self._callback_names:
            parts = [cache.get(str(index)) for index in range(len(cache))]
            if not context.upload(state, parts):
                raise _damaged(self._path, "its cache does not have this model's shape")

    def _check_names(self) -> None:
        present = {name for name in self._tensors if not name.startswith(_GROUPS)} - {"tokens", _FACTS}
        expected = {f"{kind}.{index}" for kind in ("features", "positions") for index in range(len(self._image_keys))}
        if present != expected:
            name = min(present ^ expected)
            raise _damaged(self._path, f"its tensor {name!r} is {'unexpected' if name in present else 'missing'}")

    def _group(self, kind: str) -> Tensors:
        prefix = f"{kind}."
        return {name.removeprefix(prefix): array for name, array in self._tensors.items() if name.startswith(prefix)}

    def _image(self, index: int, device: Device, length: int) -> ImageSpan:
        positions = self._tensors[f"positions.{index}"]  # [rows], or fewer
        features = self._tensors[f"features.{index}"]  # [rows, hidden]
        has_types = positions.dtype == np.int64 and features.dtype == np.float32
        has_shapes = positions.ndim == 1 and features.ndim == 2 and 0 < len(positions) <= len(features)
        if not (has_types and has_shapes and (np.diff([-1, *positions, length]) > 0).all()):
            raise _damaged(self._path, f"its image {index} does not fit its tokens")
        # Features that another precision made must not pass for the ones that this model would make.
        key = self._image_keys[index] if self._is_cache_usable else array_digest({"features": features})
        return ImageSpan(key, positions, device.upload(features))


def _read(path: Path, fingerprint: Fingerprint) -> tuple[Tensors, dict[str, str]]:
    """The tensors and the metadata."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ModelError(f"{path} is not a regular file. Pass a file that seq.save() wrote.")
        with patiently(lambda: path.open("rb")):  # on Windows, this waits for a save and holds off the next
            require_file(path)
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _check_header(path, metadata, fingerprint)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except FileNotFoundError as error:
        raise ModelError(f"{path} does not exist. Pass a file that seq.save() wrote.") from error
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror or error}. Check that file.") from error
    except (SafetensorError, TypeError) as error:
        raise ModelError(
            f"{path} is damaged, or is not a saved sequence ({error}). Pass a file that seq.save() wrote."
        ) from error
    if "tokens" not in tensors or metadata.get("checksum") != _checksum(tensors):
        raise _damaged(path, "its content does not match its checksum")
    return tensors, metadata


def _fits(content: CheckedContent, context: Context) -> bool:
    if any(len(rows) > len(content.ids) for rows in content.token_inputs.values()):
        return False
    if context.io.attends_to_images:
        columns = content.token_inputs[IMAGE_MASK].shape[1] if IMAGE_MASK in content.token_inputs else 0
        shapes = {tuple(image.features.shape) for image in content.images}
        return columns == len(content.images) and len(shapes) <= 1
    if context.embedder:
        context.embedder.check_width(content.images)
        return True
    return not content.images


def _check_header(path: Path, metadata: dict[str, str], fingerprint: Fingerprint) -> None:
    if metadata.get("format") != FORMAT:
        raise ModelError(f"{path} is not a saved sequence. Pass a file that seq.save() wrote.")
    if metadata.get("version") not in _READABLE_VERSIONS:
        raise ModelError(
            f"{path} has format {metadata.get('version')}, and this release reads up to {VERSION}. Upgrade genloop."
        )
    if metadata.get("model") != fingerprint.model:
        raise ModelError(f"{path} was saved from another model. Restore it with the model that saved it.")


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}. Remove it, and save the sequence again.")


def _checksum(tensors: Tensors) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.tobytes(), crc)
    return f"{crc:08x}"
