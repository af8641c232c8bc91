"""What transformers' config.json says about a model, under the several names that it has for each thing."""

from pathlib import Path
from typing import Any

from genloop.converter.format import end_tokens
from genloop.loading.layouts.wanted import Graphs
from genloop.manifest import Manifest
from genloop.storage.files import damaged, positive_setting, read_json

WHISPER_START = "<|startoftranscript|>"
_CONTEXT = ("max_target_positions", "max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "seq_length")
_HEADS = ("decoder_attention_heads", "num_attention_heads", "n_head", "num_heads")
_PHI3_THRESHOLD = 4096  # transformers' default, which it leaves out of a text_config


def described(folder: Path, layout: str, graphs: Graphs) -> Manifest:
    """The manifest of those graphs. The configs may also lie one folder up."""
    paths = {role: folder / name for role, name in graphs.items()}
    if not (folder / "tokenizer.json").exists() and (folder.parent / "tokenizer.json").exists():
        folder = folder.parent
    whole, text = _configs(folder)

    def size(*keys: str) -> int:
        return next((positive_setting(text, key, folder / "config.json") for key in keys if text.get(key)), 0)

    vocab_size, heads = size("vocab_size") + size("additional_vocab_size"), size(*_HEADS)
    return Manifest(
        folder=folder,
        layout=layout,
        decoder=paths.pop("decoder"),
        first_pass=paths.pop("first_pass", None),
        stages=paths,
        vocab_size=vocab_size,
        context_length=size(*_CONTEXT),
        kv_heads=size("num_key_value_heads") or heads,
        head_dim=size("head_dim", "d_kv") or (heads and size("hidden_size", "n_embd", "d_model") // heads),
        heads_guessed=not (size("num_key_value_heads") and size("head_dim", "d_kv")),
        eos_ids=end_ids(folder, whole, vocab_size),
        family=family(folder),
        start_id=start_id(folder) if "encoder" in paths else None,
        long_rope=long_rope(folder),
    )


def end_ids(folder: Path, config: dict[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Those that the model can give. `vocab_size` is 0 if it is not known."""
    return tuple(token for token in end_tokens(folder, config) if token >= 0 and (token < vocab_size or not vocab_size))


def text_config(folder: Path) -> dict[str, Any]:
    """The decoder's settings, which a pipeline's config holds in a section."""
    return _configs(folder)[1]


def family(folder: Path) -> str:
    return str(_configs(folder)[0].get("model_type") or "")


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = config.get("rope_scaling") or config.get("rope_parameters")
    return settings if isinstance(settings, dict) else {}


def long_rope(folder: Path) -> int:
    """The length past which the model uses other rotary tables, or 0."""
    config = text_config(folder)
    rope = rope_settings(config)
    if "long_factor" not in rope:
        return 0
    key = "original_max_position_embeddings"
    default = _PHI3_THRESHOLD if config.get("model_type") == "phi3" else None
    return positive_setting(config if config.get(key) else rope, key, folder / "config.json", default)


def start_id(folder: Path) -> int:
    """The token with which an encoder-decoder's output begins."""
    for config in (read_json(folder / "generation_config.json", optional=True), text_config(folder)):
        if type(token := config.get("decoder_start_token_id")) is int:
            return token
    if (token := added_token(folder, WHISPER_START)) is not None:  # some exporters keep neither config
        return token
    raise damaged(folder, "no config.json or generation_config.json in it gives a decoder_start_token_id")


def added_token(folder: Path, spelling: str) -> int | None:
    added = read_json(folder / "tokenizer.json").get("added_tokens")
    entries = [entry for entry in added if isinstance(entry, dict)] if isinstance(added, list) else []
    ids = [entry.get("id") for entry in entries if entry.get("content") == spelling]
    return ids[0] if ids and type(ids[0]) is int else None


def _configs(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    whole = read_json(folder / "config.json", optional=True)
    text = whole.get("text_config")
    return whole, whole | text if isinstance(text, dict) else whole
