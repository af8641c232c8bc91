"""Reads a PEFT LoRA adapter, and lays it out for a decoder."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.errors import InputError, ModelError
from genloop.graph.projections import projections
from genloop.loading.adapter_config import AdapterConfig, unsupported
from genloop.loading.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS, no_adapter
from genloop.loading.decoder import Decoder
from genloop.loading.failures import explaining_memory
from genloop.loading.snapshots import checked_revision, is_hub_id
from genloop.manifest import LORA_DOWN, LORA_UP
from genloop.runtime.device import Buffer
from genloop.storage import store
from genloop.storage.files import damaged, require_file

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}

Factors = tuple[NDArray[np.float32], NDArray[np.float32]]  # [inputs, rank] and [rank, columns], with the scale


@dataclass(frozen=True, eq=False)
class Adapter:
    path: Path
    digest: str  # of what it computes
    decoder: Decoder
    inputs: dict[str, Buffer]


def find_adapter(adapter: Any, fetch: Callable[[str, str], Path]) -> Path:
    """The folder or file for a path, or for a hub id, which may end in `@revision`. `fetch` takes those two."""
    path = arguments.path("adapter", adapter)
    if os.path.lexists(path):  # Path's own tests raise on a name that is too long
        if path.is_file() and path.with_name(ADAPTER_CONFIG).exists():
            return path.parent.resolve() / path.name  # in the hub's cache, the file is a link that leads away from it
        return path.resolve()
    if isinstance(adapter, str):
        name, at, revision = adapter.partition("@")
        if is_hub_id(name):
            return fetch(name, checked_revision(revision if at else None))
    raise ModelError(f"{path} does not exist. Pass the folder that PEFT's save_pretrained wrote, or a hub id.")


def adapter_stamps(path: Path) -> str:
    """Changes whenever the adapter's files do."""
    return repr(store.stamps(_files(path)))


def _files(path: Path) -> tuple[Path, Path]:
    """The weights and the config, for a folder or for the weights' file."""
    weights = path / ADAPTER_WEIGHTS if path.is_dir() else path
    if not weights.exists():
        raise no_adapter(path, [each.name for each in path.glob("adapter_*")])
    return weights, weights.with_name(ADAPTER_CONFIG)


def read_adapter(path: Path, stamps: str, base: Decoder) -> Adapter:
    """`stamps` were taken before. A training run may be saving to that folder, and two saves must not be mixed."""
    with explaining_memory(f"loading the adapter {path}"):
        try:
            factors = _factors(*_files(path), base.manifest.kv_heads * base.manifest.head_dim)
        finally:  # a file that is being replaced can also look damaged
            if adapter_stamps(path) != stamps:
                raise ModelError(f"{path} changed while it was being read. Try again once nothing is writing to it.")
        return _laid_out(path, factors, base)


def _laid_out(path: Path, factors: dict[str, Factors], base: Decoder) -> Adapter:
    decoder = base.adapted(tuple(sorted(factors)))
    stage, inputs, digest = decoder.stage, {}, hashlib.sha256()
    for name, (down, up) in sorted(factors.items()):
        digest.update(name.encode() + down.tobytes() + up.tobytes())
    for suffix, parts in decoder.prepared.lora.items():
        downs, ups, start = [], [], 0
        expected, columns = stage.inputs[LORA_DOWN + suffix].shape[0], sum(width for _, width in parts)
        for part, width in parts:
            if part in factors:
                down, up = factors[part]
                if (len(down), up.shape[1]) != (expected, width):
                    raise InputError(
                        f"The adapter in {path} is for another model: its projection {part} is {len(down)} to "
                        f"{up.shape[1]} wide, and this model's is {expected} to {width}."
                    )
                downs.append(down)
                ups.append(np.pad(up, ((0, 0), (start, columns - start - width))))
            start += width
        for name, matrix in ((LORA_DOWN + suffix, np.hstack(downs)), (LORA_UP + suffix, np.vstack(ups))):
            inputs[name] = stage.device.upload(stage.conform(name, matrix))
    return Adapter(path, digest.hexdigest(), decoder, inputs)


def _factors(weights: Path, config_path: Path, key_width: int) -> dict[str, Factors]:
    config = AdapterConfig(config_path)
    modules: dict[str, dict[str, NDArray[np.float32]]] = {}
    for name, tensor in _tensors(weights).items():
        if not (match := _TENSOR.fullmatch(name)):
            raise unsupported(weights, f"the tensor {name}")
        modules.setdefault(match[1], {})[match[2]] = tensor
    if not modules:
        raise damaged(weights, "it holds no tensors")
    factors = {}
    for module, pair in modules.items():
        if len(pair) != 2 or (pair["A"].ndim, pair["B"].ndim) != (2, 2) or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            raise damaged(weights, f"the matrices of {module} do not fit each other")
        up, start = pair["B"].T * np.float32(config.scale(module, len(pair["A"]))), 0
        if not (parts := projections(module, up.shape[1], key_width)):
            raise unsupported(weights, f"the module {module}")
        for part, width in parts:
            if part in factors:  # as in a mixture of experts
                raise unsupported(weights, f"a second module for the projection {part}, {module}")
            factors[part], start = (pair["A"].T, up[:, start : start + width]), start + width
    return factors


def _tensors(path: Path) -> dict[str, NDArray[np.float32]]:
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    from safetensors import SafetensorError, deserialize

    require_file(path)
    try:
        # Not mapped: a mapping kills the process if its file is cut short.
        stored = deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise damaged(path, f"it is truncated, or not a safetensors file ({error})") from error
    tensors = {}
    for name, entry in sorted(stored):
        if entry["dtype"] not in _FLOATS:
            raise unsupported(path, f"the type {entry['dtype']} for {name}")
        tensor = np.frombuffer(entry["data"], _FLOATS[entry["dtype"]]).reshape(entry["shape"]).astype(np.float32)
        if not np.isfinite(tensor).all():
            raise damaged(path, f"{name} holds NaN or infinity")
        tensors[name] = tensor
    return tensors
