"""The config files of a model's folder, each parsed once, and what they say under transformers' several spellings."""

from functools import cached_property
from pathlib import Path
from typing import Any

from genloop.converter.format import end_tokens
from genloop.storage.files import damaged, positive_setting, read_json

CONFIG = "config.json"
GENAI_CONFIG = "genai_config.json"
GENERATION_CONFIG = "generation_config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
IMAGE_CONFIGS = ("processor_config.json", GENAI_CONFIG, CONFIG, "image_processor.json", PREPROCESSOR_CONFIG)
WHISPER_CONFIGS = (CONFIG, PREPROCESSOR_CONFIG, GENERATION_CONFIG)
WHISPER_START = "<|startoftranscript|>"
_PHI3_THRESHOLD = 4096  # transformers' default, which it leaves out of a text_config
_LONG_ROPE_KEYS = ("short_factor", "long_factor", "short_mscale", "long_mscale")
_DEFAULT_ROPE_THETA = 10000


class ModelConfigs:
    """A file is read when it is first needed, so damage to one that the layout does not use is no error."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._parsed: dict[str, dict[str, Any]] = {}
        self._neighbours: dict[Path, ModelConfigs] = {}

    def at(self, folder: Path) -> "ModelConfigs":
        """The configs of a folder above or below this one. Asking twice gives the same object."""
        if folder == self.folder:
            return self
        return self._neighbours.setdefault(folder, ModelConfigs(folder))

    def file(self, name: str) -> dict[str, Any]:
        """The JSON file of that name, or empty if there is none."""
        if name not in self._parsed:
            self._parsed[name] = read_json(self.folder / name, optional=True)
        return self._parsed[name]

    @property
    def config(self) -> dict[str, Any]:
        return self.file(CONFIG)

    @property
    def genai(self) -> dict[str, Any]:
        return self.file(GENAI_CONFIG)

    @property
    def generation(self) -> dict[str, Any]:
        return self.file(GENERATION_CONFIG)

    @cached_property
    def text(self) -> dict[str, Any]:
        """The decoder's settings: config.json, overlaid with its text_config if the model has several stages."""
        section = self.config.get("text_config")
        return self.config | section if isinstance(section, dict) else self.config

    @cached_property
    def _added_tokens(self) -> list[dict[str, Any]]:
        added = read_json(self.folder / "tokenizer.json").get("added_tokens")
        if not isinstance(added, list):
            return []
        return [entry for entry in added if isinstance(entry, dict)]

    def family(self) -> str:
        return str(self.config.get("model_type") or "")

    def size(self, *keys: str) -> int:
        """The first of these settings that the decoder has, or 0."""
        for key in keys:
            if self.text.get(key):
                return positive_setting(self.text, key, self.folder / CONFIG)
        return 0

    def end_ids(self, config: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
        """The end tokens of `config` and generation_config.json that the model can give. `vocab_size` may be 0."""
        tokens = end_tokens(self.folder, config, self.generation)
        return tuple(token for token in tokens if token >= 0 and (token < vocab_size or not vocab_size))

    def start_id(self) -> int:
        """The token with which an encoder-decoder's output begins."""
        for config in (self.generation, self.text):
            token = config.get("decoder_start_token_id")
            if type(token) is int:
                return token
        token = self.added_token(WHISPER_START)  # some exporters keep neither config
        if token is None:
            raise damaged(self.folder, "no config.json or generation_config.json in it gives a decoder_start_token_id")
        return token

    def added_token(self, spelling: str) -> int | None:
        """The id of one of tokenizer.json's added tokens."""
        ids = [entry.get("id") for entry in self._added_tokens if entry.get("content") == spelling]
        return ids[0] if ids and type(ids[0]) is int else None

    def long_rope_threshold(self) -> int:
        """The length past which the model uses other rotary tables, or 0."""
        rope = self._rope()
        if "long_factor" not in rope:
            return 0
        key = "original_max_position_embeddings"
        section = self.text if self.text.get(key) else rope
        default = _PHI3_THRESHOLD if self.text.get("model_type") == "phi3" else None
        return positive_setting(section, key, self.folder / CONFIG, default)

    def long_rope_settings(self) -> dict[str, Any]:
        """What a long rope's tables are computed from, unchecked. Empty for any other model."""
        rope = self._rope()
        if "long_factor" not in rope:
            return {}
        settings = {key: rope[key] for key in _LONG_ROPE_KEYS if key in rope}
        settings["rope_theta"] = rope.get("rope_theta") or self.text.get("rope_theta") or _DEFAULT_ROPE_THETA
        return settings

    def _rope(self) -> dict[str, Any]:
        settings = self.text.get("rope_scaling") or self.text.get("rope_parameters")
        return settings if isinstance(settings, dict) else {}
