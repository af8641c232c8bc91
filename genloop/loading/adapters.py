"""Reads a PEFT LoRA adapter, and lays it out for a decoder."""

import hashlib
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.errors import InputError, ModelError
from genloop.files import damaged, read_json, require_file
from genloop.loading.decoder import Decoder
from genloop.loading.manifest import LORA_DOWN, LORA_UP
from genloop.loading.projections import projections
from genloop.runtime.device import Buffer

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Each of these changes what the stored matrices mean.
_VARIANTS = ("use_dora", "use_qalora", "use_bdlora", "layer_replication", "alora_invocation_tokens", "arrow_config")

Factors = tuple[NDArray[np.float32], NDArray[np.float32]]  # [inputs, rank] and [rank, columns], with the scale


@dataclass(frozen=True, eq=False)
class Adapter:
    path: Path
    digest: str  # of what it computes
    decoder: Decoder
    inputs: dict[str, Buffer]


def adapter_files(path: Path) -> tuple[Path, Path]:
    """The weights and the config, for a folder or for the weights' file."""
    if not os.path.lexists(path):  # Path's own tests raise on a name that is too long
        raise ModelError(f"{path} does not exist. Pass the folder that PEFT's save_pretrained wrote.")
    weights = path / WEIGHTS if path.is_dir() else path
    if not weights.exists() and (path / "adapter_model.bin").exists():
        raise ModelError(f"{path} holds a pickled adapter, which genloop never opens. Save it as safetensors.")
    if not weights.exists():
        raise ModelError(f"{weights} does not exist. Pass the folder that PEFT's save_pretrained wrote.")
    return weights, weights.with_name(CONFIG)


def read_adapter(path: Path, base: Decoder) -> Adapter:
    factors = _factors(*adapter_files(path), base.manifest.kv_heads * base.manifest.head_dim)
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
    config = read_json(config_path)
    if config.get("peft_type", "LORA") != "LORA":
        raise _unsupported(config_path, f"the method {config['peft_type']}")
    for option in filter(config.get, _VARIANTS):
        raise _unsupported(config_path, option)
    # These take the adapter's first value out of the base weights.
    if re.match("pissa|olora|corda|loftq|lora_ga", str(config.get("init_lora_weights"))):
        raise _unsupported(config_path, f"init_lora_weights={config['init_lora_weights']!r}")
    modules: dict[str, dict[str, NDArray[np.float32]]] = {}
    for name, tensor in _tensors(weights).items():
        if not (match := _TENSOR.fullmatch(name)):
            raise _unsupported(weights, f"the tensor {name}")
        modules.setdefault(match[1], {})[match[2]] = tensor
    if not modules:
        raise damaged(weights, "it holds no tensors")
    factors = {}
    for module, pair in modules.items():
        if len(pair) != 2 or (pair["A"].ndim, pair["B"].ndim) != (2, 2) or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            raise damaged(weights, f"the matrices of {module} do not fit each other")
        up, start = pair["B"].T * np.float32(_scale(config, config_path, module, len(pair["A"]))), 0
        if not (parts := projections(module, up.shape[1], key_width)):
            raise _unsupported(weights, f"the module {module}")
        for part, width in parts:
            if part in factors:  # as in a mixture of experts
                raise _unsupported(weights, f"a second module for the projection {part}, {module}")
            factors[part], start = (pair["A"].T, up[:, start : start + width]), start + width
    return factors


def _scale(config: dict[str, Any], path: Path, module: str, rank: int) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        scale = float(next(own, config.get("lora_alpha", 8))) / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise damaged(path, f"lora_alpha or alpha_pattern is malformed ({error})") from error
    if not math.isfinite(scale):
        raise damaged(path, f"lora_alpha is {scale}")
    return scale


def _tensors(path: Path) -> dict[str, NDArray[np.float32]]:
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    require_file(path)
    try:
        tensors = {name: tensor.astype(np.float32) for name, tensor in load_file(path).items()}
    except (SafetensorError, TypeError) as error:
        raise damaged(path, f"it is truncated, or not a safetensors file ({error})") from error
    for name in (name for name, tensor in tensors.items() if not np.isfinite(tensor).all()):
        raise damaged(path, f"{name} holds NaN or infinity")
    return tensors


def _unsupported(path: Path, feature: str) -> ModelError:
    return ModelError(
        f"{path} uses {feature}. genloop applies plain LoRA to the decoder's attention and feed-forward projections. "
        "Merge this adapter with PEFT's merge_and_unload, and load the result."
    )
