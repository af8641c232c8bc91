"""A checkpoint's config.json, or one section of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from genloop.errors import ModelError
from genloop.storage.files import damaged, positive_setting

# The kinds of layer, as a config's layer_types names them.
FULL = "full_attention"
SLIDING = "sliding_attention"


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    source: Path | str  # the checkpoint's folder or hub id
    prefix: str = ""  # this section's path, such as "text_config.", for messages

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """transformers leaves out of a file what has its default. A setting that is null stays null."""
        return replace(self, values={**defaults, **self.values})

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values={**self.values, **values})

    def section(self, key: str) -> "Config":
        values = self.values.get(key)
        if not isinstance(values, dict | None):
            raise self.damaged(f"{self.prefix}{key} must be a JSON object, not {values!r}")
        return replace(self, values=values or {}, prefix=f"{self.prefix}{key}.")

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def size(self, key: str, default: int | None = None) -> int:
        """A setting that must be a positive integer."""
        return positive_setting({self.prefix + key: self.get(key)}, self.prefix + key, self._path, default)

    def number(self, key: str, default: float | None = None) -> float:
        """A setting that must be a positive, finite number."""
        value = default if self.get(key) is None else self.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self.damaged(
                f"{self.prefix}{key} is missing or malformed: it must be a positive number, not {value!r}"
            )
        return float(value)

    def quotient(self, total: str, parts: str) -> int:
        """One size divided by another, which must leave no remainder."""
        if self.size(total) % self.size(parts):
            raise self.damaged(f"{total} ({self.get(total)}) is not a multiple of {parts} ({self.get(parts)})")
        return self.size(total) // self.size(parts)

    def refuse(self, *keys: str) -> None:
        """Raises if one of these options is set. They would change the result, and are not implemented."""
        for key in keys:
            if self.get(key):
                raise self.unsupported(self.prefix + key)

    def unsupported(self, feature: str) -> ModelError:
        return ModelError(
            f"{self.source} uses {feature}, which is unsupported in genloop's converter. Export it with "
            "`python -m onnxruntime_genai.models.builder -i SOURCE -o OUTPUT -p int4 -e cpu` or, if that does not know "
            "the model, with `optimum-cli export onnx -m SOURCE OUTPUT`, and load OUTPUT."
        )

    def damaged(self, cause: str) -> ModelError:
        return damaged(self._path, cause)

    @property
    def _path(self) -> Path:
        return Path(self.source, "config.json")
