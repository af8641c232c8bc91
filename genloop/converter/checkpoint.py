"""The tensors of a transformers checkpoint on disk, read one at a time."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from genloop.converter.format import WEIGHTS, WEIGHTS_INDEX, shard_names
from genloop.errors import ModelError
from genloop.storage.files import damaged, require_file

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}
_SLAB = 1 << 20  # numbers checked at a time


@dataclass(frozen=True)
class _Stored:
    """Where a tensor is in a safetensors file."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    size: int  # in bytes

    def equals(self, other: "_Stored") -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        ours = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        theirs = np.fromfile(other.path, np.uint8, other.size, offset=other.offset)
        return np.array_equal(ours, theirs)


class Checkpoint:
    def __init__(self, folder: Path, renames: Mapping[str, str]) -> None:
        """`renames` replaces patterns at the start of a name, so that each tensor has one name however it was saved."""
        self.folder = folder
        self._tensors: dict[str, _Stored] = {}
        self._digests: dict[str, str] = {}  # of the tensors that have been read
        for path in self._shards():
            for stored in _contents(path):
                self._add(_renamed(stored.name, renames), stored)

    def _add(self, name: str, stored: _Stored) -> None:
        """Two shards may hold the same tensor, but only under one name and with the same bytes."""
        earlier = self._tensors.get(name)
        if earlier and earlier.name != stored.name:
            raise damaged(stored.path, f"{stored.name} and {earlier.name} name the same tensor")
        if earlier and not earlier.equals(stored):
            raise damaged(stored.path, f"{earlier.path.name} holds another {stored.name}")
        self._tensors[name] = stored

    @property
    def digest(self) -> str:
        """Of the tensors that have been read, however they are sharded. Saved sequences rely on this never changing."""
        listing = "".join(f"{name} {digest}\n" for name, digest in sorted(self._digests.items()))
        return hashlib.sha256(listing.encode()).hexdigest()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tie(self, embedding: str, head: str) -> None:
        """Of two modules that share a weight, safetensors keeps either name. Here it becomes the embedding's."""
        if f"{embedding}.weight" not in self and f"{head}.weight" in self:
            self._tensors[f"{embedding}.weight"] = self._tensors.pop(f"{head}.weight")

    def unread(self, ignored: str) -> list[str]:
        """The stored names of the tensors that have not been read, and in which the pattern `ignored` is not found."""
        names = sorted(self._tensors.keys() - self._digests.keys())
        return [self._tensors[name].name for name in names if not re.search(ignored, name)]

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        """A tensor in its stored float type, which must have the shape that the config implies."""
        if name not in self:
            raise ModelError(f"The checkpoint in {self.folder} lacks the tensor {name}, which its config.json implies.")
        stored = self._tensors[name]
        if stored.dtype not in _FLOATS:
            raise ModelError(
                f"{stored.name} in {stored.path} is {stored.dtype}. "
                "Convert the original checkpoint, not a quantized one."
            )
        if stored.shape != shape:
            cause = f"{stored.name} has shape {list(stored.shape)}, but config.json implies {list(shape)}"
            raise damaged(stored.path, cause)
        # A plain read, since copying out of a mapping would make the tensor resident twice.
        flat = np.fromfile(stored.path, _FLOATS[stored.dtype], math.prod(shape), offset=stored.offset)
        for start in range(0, flat.size, _SLAB):
            if not np.isfinite(flat[start : start + _SLAB].astype(np.float32, copy=False)).all():
                raise damaged(stored.path, f"{stored.name} holds NaN or infinity")
        self._digests[name] = hashlib.sha256(flat.view(np.uint8).data).hexdigest()
        return flat.reshape(shape)

    def _shards(self) -> list[Path]:
        single = self.folder / WEIGHTS
        index = self.folder / WEIGHTS_INDEX
        if single.exists() or not index.exists():
            return [single]
        return [self.folder / name for name in shard_names(index)]


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    """Only the first pattern that matches is replaced."""
    for pattern, prefix in renames.items():
        if match := re.match(pattern, name):
            return prefix + name[match.end() :]
    return name


def _contents(path: Path) -> list[_Stored]:
    require_file(path)
    try:
        with safe_open(path, "numpy") as checked:  # opening checks the header against itself and the file's size
            names = checked.keys()
    except SafetensorError as error:
        raise damaged(path, f"it is truncated, or not a safetensors file ({error})") from error
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        start = file.tell()
    tensors = []
    for name in names:
        entry = header[name]
        first, last = entry["data_offsets"]
        tensors.append(_Stored(path, name, entry["dtype"], tuple(entry["shape"]), start + first, last - first))
    return tensors
