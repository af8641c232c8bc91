"""What tokenizer_config.json and special_tokens_map.json say about tokens, which tokenizer.json may not."""

import re
from pathlib import Path
from typing import Any

from genloop.storage.files import read_json

Entry = dict[str, Any]  # an added token, as tokenizer.json lists it

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BRACKETED = re.compile(r"<.+>|\[.+\]")


class TokenizerConfig:
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "tokenizer_config.json", optional=True)
        token_map = read_json(folder / "special_tokens_map.json", optional=True)
        # As in transformers, the map has the last word only beside a config of the older kind.
        settings = token_map | config if "added_tokens_decoder" in config else config | token_map
        self.add_bos_token = settings.get("add_bos_token")
        self.chat_template = config.get("chat_template")
        self.named = _named_tokens(settings)  # spellings, by names such as bos_token
        ends = (file.get(name) for file in (config, token_map) for name in ("eos_token", "eot_token"))
        self.ends = _spellings(list(ends))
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
            # Such a normalizer also puts its space before the token's spelling, which then matches only after one.
            if prepends_space and (entry["special"] or _BRACKETED.fullmatch(entry["content"])):
                entry["normalized"] = False
        return sorted(by_spelling.values(), key=lambda entry: entry["id"])


def _entry(spelling: str, token: int, special: bool) -> Entry:
    flags = dict.fromkeys(_FLAGS, False) | {"special": special, "normalized": not special}
    return {"id": token, "content": spelling, **flags}


def _spelling(value: Any) -> str | None:
    spelling = value.get("content") if isinstance(value, dict) else value
    return spelling if isinstance(spelling, str) else None


def _spellings(values: Any) -> list[str]:
    found = map(_spelling, values) if isinstance(values, list) else ()
    return [spelling for spelling in found if spelling]


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    values = {name: value for name, value in settings.items() if name.endswith("_token")}
    for section in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(settings.get(section), dict):
            values |= settings[section]
    spellings = {name: _spelling(value) for name, value in values.items()}
    return {name: spelling for name, spelling in spellings.items() if spelling}


def _listed_tokens(decoder: Any) -> list[Entry]:
    """The entries of `added_tokens_decoder`, with only the flags that it states."""
    listed = []
    for token, value in decoder.items() if isinstance(decoder, dict) else ():
        if token.isdecimal() and len(token) < 10 and isinstance(value, dict) and _spelling(value):
            flags = {flag: value[flag] for flag in _FLAGS if isinstance(value.get(flag), bool)}
            listed.append({"id": int(token), "content": value["content"], **flags})
    return listed
