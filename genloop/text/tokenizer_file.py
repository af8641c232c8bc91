"""Reads tokenizer.json. Parsing it is the largest part of a warm start, so the disk cache keeps a quicker form."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers

from genloop.errors import ModelError
from genloop.storage import store
from genloop.storage.files import damaged, read_text
from genloop.text.tokenizer_config import TokenizerConfig

_NAME = "tokenizer.json"
_NEWER_FLAGS = ("fuse_unk", "byte_fallback", "ignore_merges")  # off unless stated, and older libraries leave them out


def read_source(folder: Path, config: TokenizerConfig) -> str:
    """The tokenizer's JSON, with the tokens that the config adds."""
    path = folder / _NAME
    if not path.exists():
        raise ModelError(f"{folder} has no tokenizer.json. Copy it there from the original model.")

    def build(entry: Path) -> list[Path]:
        source = read_text(path)
        try:
            backend = parse(source)
        except Exception as error:  # tokenizers raises plain Exception
            raise damaged(path, error) from error
        spec = json.loads(source)
        prepends_space = _prepends(spec.get("normalizer"))
        spec["added_tokens"] = config.added_tokens(spec.get("added_tokens", []), backend.get_vocab(), prepends_space)
        (entry / _NAME).write_bytes(_compact(spec).encode())
        return [path]

    key = [path.absolute(), config.key, tokenizers.__version__, store.code_digest("text")]
    return (store.cached("tokenizers", key, build) / _NAME).read_bytes().decode()


def parse(source: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(source)
    backend.no_truncation()  # a file saved after training may ask for both
    backend.no_padding()
    return backend


def content_digest(source: str, settings: object) -> str:
    """Of `read_source`'s JSON and these settings. What only tells how the file was saved is left out."""
    spec = json.loads(source)
    for unused in ("version", "truncation", "padding"):
        spec.pop(unused, None)
    spec["model"] = dict.fromkeys(_NEWER_FLAGS, False) | {
        name: value for name, value in spec["model"].items() if value is not None
    }
    return hashlib.sha256(json.dumps([spec, settings], sort_keys=True).encode()).hexdigest()


def _prepends(normalizer: Any) -> bool:
    if normalizer is None:
        return False
    return normalizer.get("type") == "Prepend" or any(map(_prepends, normalizer.get("normalizers", ())))


def _compact(spec: dict[str, Any]) -> str:
    """Merges parse a third faster as "left right" than as pairs, where that spelling means the same."""
    pairs = [merge for merge in spec["model"].get("merges") or () if isinstance(merge, list)]
    if pairs and not any(" " in left + right or left.startswith("#version") for left, right in pairs):
        spec["model"]["merges"] = [" ".join(pair) for pair in pairs]
    return json.dumps(spec, separators=(",", ":"), ensure_ascii=False)
