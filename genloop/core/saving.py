"""A sequence as one safetensors file. docs/formats.md describes it."""

import json
import os
import stat
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from genloop.core.content import token_ids
from genloop.core.context import Context
from genloop.core.state import CachedSequence
from genloop.errors import InputError, ModelError
from genloop.executor.conditioning import IMAGE_MASK, NOTHING, Given, Piece, Span, array_digest
from genloop.runtime.device import Device
from genloop.storage.atomic import replacing
from genloop.storage.files import require_file

FORMAT = "genloop.sequence"
PLAIN, WITH_GIVEN = "1", "2"  # versions; the first is written wherever it is enough
_GROUPS = ("cache.", "source.", "inputs.", "rows.")
_MAX_HEADER = 1 << 24  # bytes


@dataclass(frozen=True)
class Identity:
    model: str  # a file opens only for the same model
    cache: str  # and its cache is used only if this is the same too


def save(sequence: CachedSequence, path: Path, identity: Identity) -> None:
    sequence._require_open()
    if len(sequence):
        sequence.device_logits()
    parts = sequence._context.download(sequence._slot, len(sequence))
    tensors = {"tokens": sequence._history()} | {f"cache.{i}": part.view(np.uint8) for i, part in enumerate(parts)}
    metadata = {"format": FORMAT, "version": PLAIN, "model": identity.model, "cache": identity.cache}
    if sequence._slot.given is not NOTHING or sequence._watched:
        metadata["version"] = WITH_GIVEN
        tensors |= {name: _storable(array) for name, array in _given_tensors(sequence).items()}
    try:
        with replacing(path) as partial:
            if path.exists() and not _may_be_replaced(path):
                raise ModelError(f"Cannot write {path}: it is not a saved sequence. Choose another name, or remove it.")
            save_file(tensors, partial, metadata | {"checksum": _checksum(tensors)})
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ModelError(f"Cannot write {path}: {cause}. Choose another path.") from error


def _may_be_replaced(path: Path) -> bool:
    """A saved sequence, even one that is cut short, or an empty file such as `tempfile` makes."""
    with path.open("rb") as file:
        start = file.read(8)
        header = file.read(min(int.from_bytes(start, "little"), _MAX_HEADER))
    try:
        return not start or json.loads(header)["__metadata__"]["format"] == FORMAT
    except (ValueError, KeyError, TypeError, RecursionError):
        return False


def _given_tensors(sequence: CachedSequence) -> dict[str, NDArray[Any]]:
    given, device = sequence._slot.given, sequence._context.stage.device
    facts = {
        "adapter": given.adapter and {"path": str(given.adapter.path), "digest": given.adapter.digest},
        "callbacks": [name for name, value in given.inputs.items() if callable(value)],
        "outputs": sequence._watched,
        "images": [span.key for span in given.spans],
    }
    tensors = {"given": np.frombuffer(json.dumps(facts).encode(), np.uint8)}
    tensors |= {f"source.{name}": array for name, array in (given.encoded.source if given.encoded else {}).items()}
    ports = sequence._context.ports
    tensors |= {f"inputs.{n}": ports.declared(n, value) for n, value in given.inputs.items() if not callable(value)}
    tensors |= {f"rows.{name}": ports.declared(name, rows) for name, rows in given.rows.items()}
    for index, span in enumerate(given.spans):
        tensors |= {f"positions.{index}": span.positions, f"features.{index}": device.download(span.features)}
    return tensors


def _storable(array: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(array, np.float32 if array.dtype.name == "bfloat16" else None, order="C")


class SavedSequence:
    """A file that has been read and checked."""

    def __init__(self, path: Path, identity: Callable[[], Identity]) -> None:
        try:
            if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
                raise ModelError(f"{path} is not a regular file. Pass a file that seq.save() wrote.")
            require_file(path)
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _check_header(path, metadata, identity())
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        except FileNotFoundError as error:
            raise ModelError(f"{path} does not exist. Pass a file that seq.save() wrote.") from error
        except OSError as error:
            raise ModelError(f"{path} cannot be read: {error.strerror or error}. Check that file.") from error
        except (SafetensorError, TypeError) as error:
            raise _damaged(path, f"it is truncated, or not a safetensors file ({error})") from error
        if "tokens" not in tensors or metadata.get("checksum") != _checksum(tensors):
            raise _damaged(path, "its content does not match its checksum")
        self._path, self._tensors, self._is_ours = path, tensors, metadata.get("cache") == identity().cache
        try:
            facts = json.loads(tensors["given"].tobytes()) if "given" in tensors else {}
            adapter = facts.get("adapter")
            self._adapter = (str(adapter["path"]), str(adapter["digest"])) if adapter else None
            self._callbacks, self.outputs, self._images = (
                list(map(str, facts.get(key, ()))) for key in ("callbacks", "outputs", "images")
            )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise _damaged(path, f"its tensor 'given' is malformed ({error})") from error
        if not all(key.isascii() for key in self._images):
            raise _damaged(path, "the key of an image is not a digest")
        images = {f"{kind}.{index}" for kind in ("features", "positions") for index in range(len(self._images))}
        for name in ({name for name in tensors if not name.startswith(_GROUPS)} - {"tokens", "given"}) ^ images:
            raise _damaged(path, f"its tensor {name!r} is {'unexpected' if name in tensors else 'missing'}")

    def _group(self, kind: str) -> dict[str, NDArray[Any]]:
        return {name[len(kind) + 1 :]: array for name, array in self._tensors.items() if name.startswith(f"{kind}.")}

    def given(self, make: Callable[[Any, Any, Any], Given], adapter: Any, callbacks: Any) -> Given:
        """`make` takes an adapter, inputs and a source."""
        if not isinstance(callbacks, Mapping | None) or set(callbacks or ()) != set(self._callbacks):
            names = ", ".join(self._callbacks) or "there are none"
            raise InputError(f"inputs must hold the callbacks that {self._path} was saved with, and no more: {names}.")
        path, digest = self._adapter or (None, None)
        if path and adapter is None and not os.path.lexists(path):
            raise ModelError(f"{self._path} needs the adapter that was in {path}. Say where it is now, with adapter=.")
        inputs = {**self._group("inputs"), **(callbacks or {})}
        given = make(path if adapter is None else adapter, inputs or None, self._group("source") or None)
        if (given.adapter and given.adapter.digest) != digest:
            was = f"another adapter than is now in {adapter or path}" if digest else "no adapter"
            raise ModelError(f"{self._path} was saved with {was}. Restore it as it was saved.")
        return given

    def fill(self, sequence: CachedSequence) -> None:
        context = sequence._context
        try:
            ids = token_ids(self._tensors["tokens"], context.vocab_size)
            rows = {name: context.ports.rows(name, array) for name, array in self._group("rows").items()}
            spans = tuple(self._span(index, context.stage.device, len(ids)) for index in range(len(self._images)))
            if not _fits(piece := Piece(ids, spans, rows), context):
                raise _damaged(self._path, "its images and further inputs do not fit each other, or this model")
            sequence.append(piece)
        except (InputError, KeyError) as error:
            raise ModelError(f"{self._path} does not fit this model. {error}") from error
        cache = self._group("cache")
        if cache and self._is_ours and not self._callbacks:  # otherwise the tokens are computed anew, when needed
            parts = [cache.get(str(index)) for index in range(len(cache))]
            if not context.upload(sequence._slot, parts, len(sequence)):
                raise _damaged(self._path, "its cache does not have this model's shape")

    def _span(self, index: int, device: Device, length: int) -> Span:
        positions, features = self._tensors[f"positions.{index}"], self._tensors[f"features.{index}"]
        is_rising = (
            positions.dtype == np.int64 and positions.ndim == 1 and (np.diff([-1, *positions, length]) > 0).all()
        )
        if (
            not is_rising
            or features.dtype != np.float32
            or features.ndim != 2
            or not 0 < len(positions) <= len(features)
        ):
            raise _damaged(self._path, f"its image {index} does not fit its tokens")
        # Features that another precision made must not pass for the ones that this model would make.
        key = self._images[index] if self._is_ours else array_digest({"features": features})
        return Span(key, positions, device.upload(features))


def _fits(piece: Piece, context: Context) -> bool:
    if any(len(rows) > len(piece.ids) for rows in piece.rows.values()):
        return False
    if context.ports.sees_images:
        columns = piece.rows[IMAGE_MASK].shape[1] if IMAGE_MASK in piece.rows else 0
        return columns == len(piece.spans) and len({tuple(span.features.shape) for span in piece.spans}) <= 1
    if context.embedder:
        context.embedder.check(list(piece.spans))
    return bool(context.embedder) or not piece.spans


def _check_header(path: Path, metadata: dict[str, str], identity: Identity) -> None:
    if metadata.get("format") != FORMAT:
        raise ModelError(f"{path} is not a saved sequence. Pass a file that seq.save() wrote.")
    if metadata.get("version") not in (PLAIN, WITH_GIVEN):
        raise ModelError(
            f"{path} has format {metadata.get('version')}, and this release reads up to {WITH_GIVEN}. Upgrade genloop."
        )
    if metadata.get("model") != identity.model:
        raise ModelError(f"{path} was saved from another model. Restore it with the model that saved it.")


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}. Remove it, and save the sequence again.")


def _checksum(tensors: dict[str, NDArray[Any]]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(tensor.tobytes(), zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc))
    return f"{crc:08x}"
