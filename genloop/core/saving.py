"""A sequence as one safetensors file. docs/formats.md describes it."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from genloop.core.sequence import CachedSequence
from genloop.errors import InputError, ModelError

FORMAT, VERSION = "genloop.sequence", "1"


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
    metadata = {"format": FORMAT, "version": VERSION, "model": identity.model, "cache": identity.cache}
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}.partial")
    try:
        save_file(tensors, partial, metadata | {"checksum": _checksum(tensors)})
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"Cannot write {path}: {error}. Check the folder and the free space.") from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def restore(sequence: CachedSequence, path: Path, identity: Callable[[], Identity]) -> None:
    """Fills an empty sequence."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_header(path, metadata, identity())
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
    except FileNotFoundError as error:
        raise ModelError(f"{path} does not exist. Pass a file that seq.save() wrote.") from error
    except (OSError, SafetensorError, TypeError) as error:
        raise _damaged(path, f"it is truncated, or not a safetensors file ({error})") from error
    if "tokens" not in tensors or metadata.get("checksum") != _checksum(tensors):
        raise _damaged(path, "its content does not match its checksum")
    try:
        sequence.append(tensors.pop("tokens"))
    except InputError as error:
        raise ModelError(f"{path} does not fit this model. {error}") from error
    if metadata.get("cache") == identity().cache:  # otherwise the tokens are computed anew, when logits are needed
        parts = [tensors.get(f"cache.{index}") for index in range(len(tensors))]
        if parts and not sequence._context.upload(sequence._slot, parts, len(sequence)):
            raise _damaged(path, "its cache does not have this model's shape")


def _check_header(path: Path, metadata: dict[str, str], identity: Identity) -> None:
    if metadata.get("format") != FORMAT:
        raise ModelError(f"{path} is not a saved sequence. Pass a file that seq.save() wrote.")
    if metadata.get("version") != VERSION:
        raise ModelError(
            f"{path} has format {metadata.get('version')}, and this release reads {VERSION}. Upgrade genloop."
        )
    if metadata.get("model") != identity.model:
        raise ModelError(f"{path} was saved from another model. Restore it with the model that saved it.")


def _damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged: {cause}. Save the sequence again.")


def _checksum(tensors: dict[str, NDArray[Any]]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(tensor.tobytes(), zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc))
    return f"{crc:08x}"
