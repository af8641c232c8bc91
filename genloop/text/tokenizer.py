"""A folder's tokenizer, and the ways in which text is encoded with it."""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from genloop.errors import ContextLengthError, InputError
from genloop.text.markup import markup_of
from genloop.text.tokenizer_config import TokenizerConfig
from genloop.text.tokenizer_file import content_digest, parse, read_source

History = Sequence[int] | NDArray[np.int64]

_HEADER_CHARACTERS = 16
_MIDDLE = "a"  # put before a character to see what it encodes to in the middle of a text


class Tokenizer:
    """A SentencePiece-style tokenizer puts a space before a text, and some kinds do so again after each added token."""

    def __init__(self, folder: Path) -> None:
        self.config = TokenizerConfig(folder)
        self._source = read_source(folder, self.config)
        self.backend = parse(self._source)
        entries = self.backend.get_added_tokens_decoder()
        self._entries = {entry.content: entry for entry in entries.values()}
        self.added: dict[int, str] = {token: entry.content for token, entry in entries.items()}
        self.control: dict[int, str] = {token: entry.content for token, entry in entries.items() if entry.special}
        self.markup = markup_of(self.control)
        self._variants = {(frozenset[int](), False): self.backend}
        self._control_ids = frozenset(self.control)
        self._role_markers = frozenset[int]()
        self._reply_header: Callable[[], str] | None = None
        self._encodable: set[str] = set()
        self.bos = self._leading_tokens()

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The end tokens that the tokenizer's own configs name."""
        tokens = map(self.backend.token_to_id, dict.fromkeys(self.config.ends))
        return tuple(token for token in tokens if token is not None)

    def encode(self, text: str, *, special: bool = True, continuation: bool = False) -> list[int]:
        """Adds no BOS. A continuation also gets no leading space from a SentencePiece-style tokenizer."""
        if not isinstance(text, str):
            raise InputError(f"Text must be a str, not {type(text).__name__}.")
        self._refuse_unencodable(text)
        return self._encode(text, frozenset() if special else self._control_ids, continuation)

    def encode_after(self, history: NDArray[np.int64], text: str) -> list[int]:
        """The ids that continue `history` with `text`. An empty history gets its BOS."""
        if self._is_start(history):
            ids = self.encode(text)
            return ids if len(history) or ids[: len(self.bos)] == self.bos else self.bos + ids
        self._refuse_unencodable(text)
        last = int(history[-1])
        if last in self.added:  # which may swallow whitespace, or have a space put after it
            ids = self._encode(self.added[last] + text)
            if ids[:1] == [last]:
                return ids[1:]
        return self._encode(text, continuation=True)

    def adds_space_after(self, history: History) -> bool:
        """Whether a leading space after `history` is no part of the text: the tokenizer adds it, or a reply starts."""
        if not self._adds_space:
            return False
        if self._is_start(history):
            return True
        last = int(history[-1])
        if last in self._role_markers or self._ends_with_reply_header(history):
            return True
        return last in self.added and self._encode(self.added[last] + _MIDDLE) == [last, *self.letter]

    def note_template(self, source: str, reply_header: Callable[[], str]) -> None:
        """A chat model starts its replies with a space as it does any text, whether or not its tokenizer would.

        A reply follows one of the template's control tokens, or the plain text that `reply_header` gives, if any.
        """
        self._reply_header = reply_header
        self._role_markers = frozenset(token for token, spelling in self.control.items() if spelling in source)

    def encode_between(
        self, before: int | None, text: str, after: int | None, *, hidden: frozenset[int], continuation: bool
    ) -> list[int]:
        """Text as it is encoded between two added tokens, but with the spellings of the `hidden` ones as plain text.

        None stands for an end of the text.
        """
        self._refuse_unencodable(text)
        if after is not None and self._entries[self.added[after]].lstrip:
            text = text.rstrip()
        if before is not None:
            if self._entries[self.added[before]].rstrip:
                text = text.lstrip()
            continuation = self._encode(self.added[before] + _MIDDLE) != [before, *self.letter]
        return self._encode(text, hidden, continuation)

    @functools.cached_property
    def letter(self) -> list[int]:
        """The ids of a text of one letter."""
        return self._run(_MIDDLE, frozenset(), False)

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

    def refuse_oversize(self, text: str, context_length: int) -> None:
        """Refuses text that cannot fit however it is split, without the cost of encoding it."""
        if len(text) > 8 * context_length and len(text) > self._longest_token * context_length:
            raise ContextLengthError(
                f"A text of {len(text):,} characters exceeds the context length of {context_length} tokens. Shorten it."
            )

    def digest(self, eos_ids: Sequence[int]) -> str:
        """Equal for equal content, wherever the files lie and however their JSON is laid out."""
        return content_digest(self._source, [self.config.named, self.bos, sorted(eos_ids)])

    def is_silent(self, token: int) -> bool:
        """Whether `decode` leaves it out: a control token, or an id that only pads the model's vocabulary."""
        return token in self.control or self.backend.id_to_token(token) is None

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

    @functools.cached_property
    def _separators(self) -> re.Pattern[str]:
        """The added tokens at which a text is cut before a space is put before its parts."""
        return any_of(spelling for spelling, entry in self._entries.items() if entry.special or not entry.normalized)

    def _ends_with_reply_header(self, history: History) -> bool:
        header = self._reply_header()[-_HEADER_CHARACTERS:] if self._reply_header else ""
        if not header:
            return False
        recent = [int(token) for token in history[-4 * _HEADER_CHARACTERS :]]  # a character is at most 4 tokens
        return self.decode(recent, special=True).endswith(header)

    def _is_start(self, history: History) -> bool:
        return len(history) <= len(self.bos) and list(history) in ([], self.bos)

    def _encode(self, text: str, hidden: frozenset[int] = frozenset(), continuation: bool = False) -> list[int]:
        continuation = continuation and self._adds_space
        for match in self._separators.finditer(text) if continuation else ():
            if self.backend.token_to_id(match[0]) not in hidden:  # from an added token on, the usual rules hold
                head = text[: match.start()]
                if self._entries[match[0]].lstrip:
                    head = head.rstrip()
                return self._run_hiding(head, hidden, True) + self._run_hiding(text[match.start() :], hidden, False)
        return self._run_hiding(text, hidden, continuation)

    def _run_hiding(self, text: str, hidden: frozenset[int], continuation: bool) -> list[int]:
        ids = self._run(text, frozenset(), continuation)
        if hidden.isdisjoint(ids):
            return ids
        plain = list[int]()
        for token in self._run(text, hidden, continuation):
            if token in hidden and self.added[token] in text:  # it is also an ordinary piece of the vocabulary
                for character in self.added[token]:
                    plain += self._run(character, hidden, self._adds_space)
            else:
                plain.append(token)
        return plain

    def _run(self, text: str, hidden: frozenset[int], continuation: bool) -> list[int]:
        variant = self._variants.get((hidden, continuation))
        if variant is None:
            variant = self._variant(hidden, continuation)
            self._variants[hidden, continuation] = variant
        ids: list[int] = variant.encode(text, add_special_tokens=False).ids
        return ids

    def _variant(self, hidden: frozenset[int], continuation: bool) -> tokenizers.Tokenizer:
        """A copy, because changing the user-visible tokenizer would race with other threads."""
        source = self._source
        if continuation or not hidden <= self._control_ids:
            spec = json.loads(source)
            for part in ("normalizer", "pre_tokenizer") if continuation else ():
                spec[part] = _without_leading_space(spec.get(part))
            for entry in spec["added_tokens"]:
                entry["special"] = entry["special"] or self.backend.token_to_id(entry["content"]) in hidden
            source = json.dumps(spec)
        variant = parse(source)
        variant.encode_special_tokens = bool(hidden)
        return variant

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
        wanted = self.config.add_bos_token
        spelling = self.config.named.get("bos_token")
        if wanted is False:
            return []
        if wanted and spelling and (token := self.backend.token_to_id(spelling)) is not None:
            return [token]
        encoding = self.backend.encode(_MIDDLE)
        mask = encoding.special_tokens_mask
        return list(encoding.ids[: mask.index(0)]) if 0 in mask else []


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of these that starts first, as a tokenizer finds its added tokens."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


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
