"""A transformers checkpoint on disk, read one tensor at a time."""

import hashlib
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from genloop.errors import ModelError
from genloop.files import damaged, positive_setting, read_json, require_file

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F64": np.float64}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config_path = folder / "config.json"
        self.config = read_json(self.config_path)
        self._files: dict[str, Path] = {}
        for path in self._shards():
            with self._open(path) as file:
                self._files.update(dict.fromkeys(file.keys(), path))
        self.unread = set(self._files)
        self._digests: dict[str, str] = {}

    @property
    def digest(self) -> str:
        """Of the tensors that have been read, however they are sharded. Saved sequences rely on this never changing."""
        return hashlib.sha256(
            "".join(f"{name} {digest}\n" for name, digest in sorted(self._digests.items())).encode()
        ).hexdigest()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def size(self, key: str, default: int | None = None) -> int:
        return positive_setting(self.config, key, self.config_path, default)

    def positive(self, key: str, value: Any) -> float:
        """`value`, which the config gave for `key`."""
        if not 0 < float(value) < math.inf:
            raise damaged(self.config_path, f"{key} must be a positive number, not {value!r}")
        return float(value)

    def read(self, name: str, *shape: int) -> NDArray[Any]:
        """A tensor in its stored float type, which must have the shape that the config implies."""
        if name not in self:
            raise ModelError(f"The checkpoint in {self.folder} lacks the tensor {name}, which its config.json implies.")
        path = self._files[name]
        with self._open(path) as file:  # opened anew each time, so that the pages that were read are given back
            stored = file.get_slice(name).get_dtype()
            if stored not in _FLOATS:
                raise ModelError(f"{name} in {path} is {stored}. Convert the original checkpoint, not a quantized one.")
            tensor: NDArray[Any] = file.get_tensor(name)
        if tensor.shape != shape:
            raise damaged(path, f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        if not np.isfinite(tensor).all():
            raise damaged(path, f"{name} holds NaN or infinity")
        self.unread.discard(name)
        self._digests[name] = hashlib.sha256(tensor.reshape(-1).view(np.uint8).data).hexdigest()
        return tensor

    def _shards(self) -> list[Path]:
        single, index = self.folder / "model.safetensors", self.folder / "model.safetensors.index.json"
        if single.exists() or not index.exists():
            return [single]
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(isinstance(n, str) and Path(n).name == n for n in names.values()):
            raise damaged(index, "its weight_map must name files in the same folder")
        return [self.folder / name for name in sorted(set(names.values()))]

    @staticmethod
    def _open(path: Path) -> Any:
        require_file(path)
        try:
            return safe_open(path, "numpy")
        except SafetensorError as error:
            raise damaged(path, f"it is truncated, or not a safetensors file ({error})") from error
