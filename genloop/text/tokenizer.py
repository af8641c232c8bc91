"""A folder's tokenizer, and the ways in which text is encoded with it."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from genloop.errors import ContextLengthError, InputError
from genloop.files import read_json
from genloop.text.tokenizer_file import parse, read_source

_MIDDLE = "a"  # put before a character to see what it encodes to in the middle of a text


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._source = read_source(folder)
        self.backend = parse(self._source)
        self.config = {
            **read_json(folder / "special_tokens_map.json", optional=True),
            **read_json(folder / "tokenizer_config.json", optional=True),
        }
        added = self.backend.get_added_tokens_decoder()
        self.control: dict[int, str] = {token: entry.content for token, entry in added.items() if entry.special}
        self._control_entries = {entry.content: entry for entry in added.values() if entry.special}
        spellings = sorted(self.control.values(), key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._variants = {(True, False): self.backend}
        self._encodable: set[str] = set()
        self.bos = self._leading_tokens()

    def named_token(self, name: str) -> str | None:
        """The spelling of `bos_token`, `eos_token` and the like."""
        value = self.config.get(name)
        value = value.get("content") if isinstance(value, dict) else value
        return value if isinstance(value, str) else None

    @property
    def eos_ids(self) -> tuple[int, ...]:
        token = self.backend.token_to_id(self.named_token("eos_token") or "")
        return () if token is None else (token,)

    def encode(self, text: str, *, special: bool = True, continuation: bool = False) -> list[int]:
        """Adds no BOS. A continuation also gets no leading space from a SentencePiece-style tokenizer."""
        if not isinstance(text, str):
            raise InputError(f"Text must be a str, not {type(text).__name__}.")
        self._refuse_unencodable(text)
        continuation = continuation and self._adds_space
        if continuation and special and (control := self.control_pattern.search(text)):
            cut = control.start()  # from a control token on, the usual rules hold
            return self.encode(text[:cut], continuation=True) + self.encode(text[cut:])
        ids = self._run(text, True, continuation)
        return ids if special or self.control.keys().isdisjoint(ids) else self._run(text, False, continuation)

    def encode_after(self, history: NDArray[np.int64], text: str) -> list[int]:
        """The ids that continue `history` with `text`. An empty history gets its BOS."""
        begun = len(history) > len(self.bos) or history.tolist() not in ([], self.bos)
        ids = self.encode(text, continuation=begun)
        return ids if len(history) or ids[: len(self.bos)] == self.bos else self.bos + ids

    def adds_space_after(self, history: NDArray[np.int64]) -> bool:
        """Whether text that follows `history` gets a leading space from the tokenizer, which is no part of the text."""
        if not self._adds_space:
            return False
        last = self.control.get(int(history[-1])) if len(history) else ""
        return last is not None and self.encode(last + _MIDDLE)[bool(last) :] == self.encode(_MIDDLE)

    def encode_source(self, text: str) -> list[int]:
        """For an encoder: with whatever the tokenizer puts around a text, such as T5's end token."""
        self._refuse_unencodable(text)
        ids: list[int] = self.backend.encode(text).ids
        return ids

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        if self._byte_values:
            tokens = self._mend_bytes([token for token in tokens if special or token not in self.control])
        text: str = self.backend.decode(tokens, skip_special_tokens=not special)
        return text

    def encode_between(self, before: str | None, text: str, after: str | None, *, continuation: bool) -> list[int]:
        """Plain text, encoded as it would be between these control tokens. None stands for an end of the text."""
        if after is not None and self._control_entries[after].lstrip:
            text = text.rstrip()
        if before is not None:
            text = text.lstrip() if self._control_entries[before].rstrip else text
            continuation = self.encode(before + _MIDDLE)[1:] != self.encode(_MIDDLE)  # some add a space again here
        return self.encode(text, special=False, continuation=continuation)

    def refuse_oversize(self, text: str, context_length: int) -> None:
        """Refuses text that cannot fit however it is split, without the cost of encoding it."""
        if len(text) > 8 * context_length and len(text) > self._longest_token * context_length:
            raise ContextLengthError(
                f"A text of {len(text):,} characters exceeds the context length of {context_length} tokens. Shorten it."
            )

    def digest(self, eos_ids: Sequence[int]) -> str:
        """Equal for equal content, wherever the files lie and however their JSON is laid out."""
        spec = json.loads(self._source)
        for unused in ("version", "truncation", "padding"):
            spec.pop(unused, None)
        named = {
            name: self.named_token(name) for name in self.config if self.named_token(name) and name.endswith("_token")
        }
        content = json.dumps([spec, named, self.bos, sorted(eos_ids)], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()

    @functools.cached_property
    def fingerprint(self) -> int:
        """Equal for tokenizers whose ids mean the same."""
        return hash(frozenset(self.backend.get_vocab().items()))

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        """The token for each byte, if the vocabulary spells unknown characters that way."""
        found = {byte: self.backend.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        tokens = {byte: token for byte, token in found.items() if token is not None}
        return tokens if tokens.keys() >= set("\ufffd".encode()) else {}

    @functools.cached_property
    def _byte_values(self) -> dict[int, int]:
        return {token: byte for byte, token in self._byte_tokens.items()}

    def _mend_bytes(self, tokens: list[int]) -> list[int]:
        """Puts U+FFFD for broken bytes alone. `tokenizers` would also blot out the whole characters around them."""
        mended = list[int]()
        for are_bytes, run in itertools.groupby(tokens, self._byte_values.__contains__):
            if are_bytes:
                text = bytes(self._byte_values[token] for token in run).decode(errors="replace")
                mended += (self._byte_tokens[byte] for byte in text.encode())
            else:
                mended += run
        return mended

    @functools.cached_property
    def _adds_space(self) -> bool:
        parts = (self.backend.normalizer, self.backend.pre_tokenizer)
        settings = [json.loads(part.__getstate__()) for part in parts if part is not None]
        return bool(_without_leading_space(settings) != settings)

    def _run(self, text: str, special: bool, continuation: bool) -> list[int]:
        variant = self._variants.get((special, continuation))
        if variant is None:  # a copy, because changing the user-visible tokenizer would race with other threads
            source = self._source
            if continuation:
                spec = json.loads(source)
                for part in ("normalizer", "pre_tokenizer"):
                    spec[part] = _without_leading_space(spec.get(part))
                source = json.dumps(spec)
            variant = parse(source)
            variant.encode_special_tokens = not special
            self._variants[special, continuation] = variant
        ids: list[int] = variant.encode(text, add_special_tokens=False).ids
        return ids

    def _refuse_unencodable(self, text: str) -> None:
        """A vocabulary may lack some bytes and have no unknown token, and `tokenizers` then drops them in silence."""
        for character in set(text) - self._encodable:
            if "\ud800" <= character <= "\udfff":
                cause = "half of a surrogate pair, as wrongly decoded bytes give"
            elif self._is_dropped(character):
                cause = "a character that this model's vocabulary cannot spell"
            else:
                self._encodable.add(character)
                continue
            raise InputError(
                f"The text holds U+{ord(character):04X} at index {text.index(character)}: {cause}. "
                "Remove or replace it."
            )

    def _is_dropped(self, character: str) -> bool:
        model, text = self.backend.model, _MIDDLE + character
        if not isinstance(model, tokenizers.models.BPE) or model.unk_token or model.byte_fallback:
            return False
        if self.backend.normalizer is not None:
            text = self.backend.normalizer.normalize_str(text)
        if self.backend.pre_tokenizer is not None:
            text = "".join(piece for piece, _ in self.backend.pre_tokenizer.pre_tokenize_str(text))
        return any(model.token_to_id(symbol) is None for symbol in text.replace(_MIDDLE, "", 1))

    def _leading_tokens(self) -> list[int]:
        """What starts a text: the config's word on BOS, or else whatever the tokenizer's post-processor puts first."""
        wanted, spelling = self.config.get("add_bos_token"), self.named_token("bos_token")
        if wanted is False:
            return []
        if wanted and spelling and (token := self.backend.token_to_id(spelling)) is not None:
            return [token]
        encoding = self.backend.encode(_MIDDLE)
        mask = encoding.special_tokens_mask
        return list(encoding.ids[: mask.index(0)]) if 0 in mask else []


def _without_leading_space(setting: Any) -> Any:
    """A normalizer's or pre-tokenizer's JSON, less whatever puts a space before the text."""
    if isinstance(setting, list):
        return [_without_leading_space(member) for member in setting]
    if not isinstance(setting, dict):
        return setting
    if setting.get("type") == "Prepend":
        return {"type": "Sequence", "normalizers": []}
    if setting.get("type") == "Metaspace":
        return {key: value for key, value in setting.items() if key != "add_prefix_space"} | {"prepend_scheme": "never"}
    if setting.get("type") == "ByteLevel" and "add_prefix_space" in setting:
        return setting | {"add_prefix_space": False}
    return {key: _without_leading_space(value) for key, value in setting.items()}
