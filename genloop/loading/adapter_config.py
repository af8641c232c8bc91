"""A PEFT adapter_config.json. Only what is known to leave plain LoRA as it is gets through."""

import math
import re
from pathlib import Path
from typing import Any

from genloop.errors import ModelError
from genloop.storage.files import damaged, read_json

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


class AdapterConfig:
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
        """Of the product of that module's matrices, which have that rank."""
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
