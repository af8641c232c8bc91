"""Reads a PEFT LoRA adapter, and turns it into inputs of a decoder."""

import hashlib
import math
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
from genloop.loading.contents import ADAPTER_CONFIG, ADAPTER_WEIGHTS, no_adapter
from genloop.loading.decoder import Decoder
from genloop.loading.failures import explaining_memory
from genloop.loading.snapshots import checked_revision, is_hub_id
from genloop.manifest import LORA_DOWN, LORA_UP
from genloop.runtime.device import Buffer
from genloop.storage import store
from genloop.storage.files import damaged, read_json, require_file

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_FLOATS = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}

# Other inits, such as PiSSA, take the adapter's first value out of the base weights.
_HARMLESS_INITS = ("none", "true", "false", "gaussian", "orthogonal", "eva", "mica", "nora")
_HEEDED = ("peft_type", "init_lora_weights", "r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora")
_LABELS = ("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type")
# These say which tensors the file has, and each of those is looked at.
_TARGETS = (
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("bias", "lora_bias", "trainable_token_indices", "ensure_weight_tying"),
)
_FOR_TRAINING = ("inference_mode", "lora_dropout", "runtime_config", "velora_config")
_FOR_INITS = ("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config")
_WITHOUT_EFFECT = ("fan_in_fan_out", "merge_weights", "megatron_core", "qalora_group_size")
_HARMLESS = {*_HEEDED, *_LABELS, *_TARGETS, *_FOR_TRAINING, *_FOR_INITS, *_WITHOUT_EFFECT}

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
    if base.manifest.has_uneven_cache:  # its fused products cannot be cut up, and one weight may give keys and values
        raise InputError(
            f"The layers of {base.manifest.decoder} differ in size, so it takes no adapter. "
            f"Merge {path} with PEFT, and export the result."
        )
    with explaining_memory(f"loading the adapter {path}"):
        try:
            factors = _read_factors(*_files(path), base.manifest.kv_heads * base.manifest.head_dim)
        finally:  # a file that is being replaced can also look damaged
            if adapter_stamps(path) != stamps:
                raise ModelError(f"{path} changed while it was being read. Try again once nothing is writing to it.")
        return _as_inputs(path, factors, base)


def _as_inputs(path: Path, factors: dict[str, Factors], base: Decoder) -> Adapter:
    """Uploads the matrices for each adapted product. A fused product, such as qkv, holds several projections."""
    decoder = base.adapted(tuple(sorted(factors)))
    stage = decoder.stage
    digest = hashlib.sha256()
    for name, (down, up) in sorted(factors.items()):
        digest.update(name.encode() + down.tobytes() + up.tobytes())
    inputs = {}
    for suffix, parts in decoder.prepared.lora.items():
        expected = stage.inputs[LORA_DOWN + suffix].shape[0]
        columns = sum(width for _, width in parts)
        downs = []  # each [inputs, rank]
        ups = []  # each [rank, columns], with zeros outside its own projection's columns
        start = 0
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


def _read_factors(weights: Path, config_path: Path, key_width: int) -> dict[str, Factors]:
    """By projection, such as "3.q". `key_width` is the number of columns of a layer's keys."""
    config = AdapterConfig(config_path)
    modules: dict[str, dict[str, NDArray[np.float32]]] = {}  # "A" is [rank, inputs], and "B" is [columns, rank]
    for name, tensor in _tensors(weights).items():
        match = _TENSOR.fullmatch(name)
        if not match:
            raise unsupported(weights, f"the tensor {name}")
        modules.setdefault(match[1], {})[match[2]] = tensor
    if not modules:
        raise damaged(weights, "it holds no tensors")
    factors = {}
    for module, pair in modules.items():
        if len(pair) != 2 or (pair["A"].ndim, pair["B"].ndim) != (2, 2) or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            raise damaged(weights, f"the matrices of {module} do not fit each other")
        down = pair["A"].T
        up = pair["B"].T * np.float32(config.scale(module, len(pair["A"])))
        parts = projections(module, up.shape[1], key_width)
        if not parts:
            raise unsupported(weights, f"the module {module}")
        start = 0
        for part, width in parts:
            if part in factors:  # as in a mixture of experts
                raise unsupported(weights, f"a second module for the projection {part}, {module}")
            factors[part] = (down, up[:, start : start + width])
            start += width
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


class AdapterConfig:
    """A PEFT adapter_config.json. Any option that is not known to leave plain LoRA as it is gets refused."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._values = read_json(path)
        method = self._values.get("peft_type", "LORA")
        if method != "LORA":
            raise unsupported(path, f"the method {method}")
        init = self._values.get("init_lora_weights")
        if str(init).lower() not in _HARMLESS_INITS:
            raise unsupported(path, f"init_lora_weights={init!r}, which may change the base weights")
        for option, value in self._values.items():
            if value and option not in _HARMLESS:  # PEFT writes every option, and those that are off are empty
                raise unsupported(path, f"the option {option}")

    def scale(self, module: str, rank: int) -> float:
        """The factor on the product of that module's two matrices, which have that rank."""
        try:
            stated_rank = self._setting(module, "rank_pattern", self._values.get("r", rank))
            alpha = float(self._setting(module, "alpha_pattern", self._values.get("lora_alpha", 8)))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise damaged(self._path, f"lora_alpha, alpha_pattern or rank_pattern is malformed ({error})") from error
        if not math.isfinite(alpha):
            raise damaged(self._path, f"lora_alpha is {alpha}")
        if stated_rank != rank:
            raise self._mismatch(f"it gives {module} the rank {stated_rank!r}, and the weights have {rank}")
        if not self._is_target(module):
            raise self._mismatch(f"its target_modules lack {module}, which the weights have")
        return alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank)

    def _setting(self, module: str, patterns: str, default: Any) -> Any:
        for pattern, value in (self._values.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return default

    def _is_target(self, module: str) -> bool:
        """PEFT would skip any other. Only the last part of a name counts: transformers' releases differ in the rest."""
        targets = self._values.get("target_modules")
        if not isinstance(targets, list):
            return True
        return module.rpartition(".")[2] in {str(target).rpartition(".")[2] for target in targets}

    def _mismatch(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} belongs to another adapter: {cause}. Save or download the adapter again.")


def unsupported(path: Path, feature: str) -> ModelError:
    return ModelError(
        f"{path} uses {feature}. genloop applies plain LoRA to the decoder's attention and feed-forward projections. "
        "Merge this adapter with PEFT's merge_and_unload, and load the result."
    )
