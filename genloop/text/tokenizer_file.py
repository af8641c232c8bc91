"""Reads a folder's tokenizer files: tokenizer.json, and the configs that add tokens to it or change their flags.

Parsing tokenizer.json is the largest part of a warm start, so the disk cache keeps the merged result in a quicker form.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from genloop.errors import ModelError
from genloop.storage import store
from genloop.storage.files import damaged, read_json, read_text
from genloop.text.stops import SURROGATE

Entry = dict[str, Any]  # an added token, as tokenizer.json lists it

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_NAME = "tokenizer.json"
_NEWER_FLAGS = ("fuse_unk", "byte_fallback", "ignore_merges")  # off unless stated, and older libraries leave them out


class TokenizerConfig:
    """What tokenizer_config.json and special_tokens_map.json say about tokens, which tokenizer.json may not."""

    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "tokenizer_config.json", optional=True)
        token_map = read_json(folder / "special_tokens_map.json", optional=True)
        # As in transformers, the map overrides only a config of the older kind, which has no added_tokens_decoder.
        settings = token_map | config if "added_tokens_decoder" in config else config | token_map
        self.add_bos_token = settings.get("add_bos_token")
        self.chat_template = config.get("chat_template")
        self.named = _named_tokens(settings)  # spellings, by names such as bos_token
        ends = [file.get(name) for file in (config, token_map) for name in ("eos_token", "eot_token")]
        self.ends = _spellings(ends)
        self._listed = _listed_tokens(config.get("added_tokens_decoder"))
        self._special = [
            *self.named.values(),
            *self.ends,
            *_spellings(settings.get("additional_special_tokens")),
            *_spellings(settings.get("extra_special_tokens")),
        ]

    @property
    def key(self) -> list[Any]:
        """All that `added_tokens` takes from the configs."""
        return [self._listed, self._special]

    def added_tokens(self, entries: list[Entry], vocabulary: dict[str, int], prepends_space: bool) -> list[Entry]:
        """tokenizer.json's added tokens, with those that only the configs name, and with the configs' flags."""
        by_spelling = {entry["content"]: dict(entry) for entry in entries}
        taken = set(vocabulary.values())
        for listed in self._listed:
            spelling = listed["content"]
            if spelling in by_spelling:
                entry = by_spelling[spelling]
                entry.update({flag: listed[flag] for flag in _FLAGS if flag in listed and flag != "special"})
                entry["special"] = entry["special"] or listed.get("special", False)
            elif spelling in vocabulary or listed["id"] not in taken:  # else the token was renamed since
                token = vocabulary.get(spelling, int(listed["id"]))
                by_spelling[spelling] = _entry(spelling, token, listed.get("special", False)) | listed | {"id": token}
        for spelling in self._special:
            # A plain word or sign that serves as padding or as an end stays text.
            if spelling in vocabulary and spelling not in by_spelling and _BRACKETED.fullmatch(spelling):
                by_spelling[spelling] = _entry(spelling, vocabulary[spelling], special=True)
        for entry in by_spelling.values():
            # A normalizer that prepends a space also does so to a `normalized` token, which then needs one to match.
            if prepends_space and (entry["special"] or _BRACKETED.fullmatch(entry["content"])):
                entry["normalized"] = False
        return sorted(by_spelling.values(), key=lambda entry: entry["id"])


def _entry(spelling: str, token: int, special: bool) -> Entry:
    flags = dict.fromkeys(_FLAGS, False) | {"special": special, "normalized": not special}
    return {"id": token, "content": spelling, **flags}


def _spelling(value: Any) -> str | None:
    spelling = value.get("content") if isinstance(value, dict) else value
    # JSON can spell half of a surrogate pair, but no token has one.
    return spelling if isinstance(spelling, str) and not SURROGATE.search(spelling) else None


def _spellings(values: Any) -> list[str]:
    if not isinstance(values, list):
        return []
    return [spelling for spelling in map(_spelling, values) if spelling]


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    values = {name: value for name, value in settings.items() if name.endswith("_token")}
    for section in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(section), dict):
            values |= settings[section]
    spellings = {name: _spelling(value) for name, value in values.items()}
    return {name: spelling for name, spelling in spellings.items() if spelling}


def _listed_tokens(decoder: Any) -> list[Entry]:
    """The entries of `added_tokens_decoder`, with only the flags that it states."""
    if not isinstance(decoder, dict):
        return []
    listed = []
    for token, value in decoder.items():
        if token.isdecimal() and len(token) < 10 and isinstance(value, dict) and _spelling(value):
            flags = {flag: value[flag] for flag in _FLAGS if isinstance(value.get(flag), bool)}
            listed.append({"id": int(token), "content": value["content"], **flags})
    return listed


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

    key = [config.key, tokenizers.__version__, store.code_digest("text")]
    return (store.cached("tokenizers", key, build, folder) / _NAME).read_bytes().decode()


def parse(source: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(source)
    backend.no_truncation()  # a file saved after training may ask for both
    backend.no_padding()
    return backend


def content_digest(source: str, settings: object) -> str:
    """A digest of `read_source`'s JSON and `settings`. It leaves out the keys that only tell how the file was saved."""
    spec = json.loads(source)
    for unused in ("version", "truncation", "padding"):
        spec.pop(unused, None)
    stated = {name: value for name, value in spec["model"].items() if value is not None}
    spec["model"] = dict.fromkeys(_NEWER_FLAGS, False) | stated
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
