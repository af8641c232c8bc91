"""A folder's tokenizer: encodes text at the start of a sequence or as a continuation, and decodes it.

An added token is matched whole, before the rest of a text is split. A control token is an added token that is flagged
`special`, and has no text when decoded.

Most of this file deals with one habit of SentencePiece-style tokenizers: they put a space before a text, and some do so
again after each added token. Text that continues a sequence must not get a space that the whole string would not get.
"""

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
from genloop.text.tokenizer_file import TokenizerConfig, content_digest, parse, read_source

History = Sequence[int] | NDArray[np.int64]

_HEADER_CHARACTERS = 16  # how much of the end of a reply header is compared
_LETTER = "a"  # a sample text, to see what the tokenizer does before, after and around one

# A byte-level vocabulary spells a printable byte as itself, and the others in order from U+0100 on.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = sorted(set(range(256)) - set(_PRINTABLE_BYTES))
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + index): byte for index, byte in enumerate(_OTHER_BYTES)
}


class Tokenizer:
    """Wraps a `tokenizers.Tokenizer`, the `backend`. `added`, `control` and `markup` map ids to spellings."""

    def __init__(self, folder: Path) -> None:
        self.config = TokenizerConfig(folder)
        self._source = read_source(folder, self.config)
        self.backend = parse(self._source)
        entries = self.backend.get_added_tokens_decoder()
        self._entries = {entry.content: entry for entry in entries.values()}
        self.added: dict[int, str] = {token: entry.content for token, entry in entries.items()}
        self.control: dict[int, str] = {token: entry.content for token, entry in entries.items() if entry.special}
        self.markup = markup_of(self.control)
        self._variants = {(frozenset[int](), False): self.backend}  # by the arguments of `_variant`
        self._control_ids = frozenset(self.control)
        self._role_markers = frozenset[int]()  # the control tokens that the chat template spells
        self._reply_header: Callable[[], str] | None = None
        self._encodable: set[str] = set()  # characters that have passed `_refuse_unencodable`
        self._known_bytes: dict[int, bytes] = {}  # what `token_bytes` has answered
        self.bos = self._leading_tokens()

    @property
    def bos_id(self) -> int | None:
        """The token that is put before a text, or else the one that the configs name as `bos_token`."""
        if self.bos:
            return self.bos[0]
        spelling = self.config.named.get("bos_token")
        token: int | None = self.backend.token_to_id(spelling) if spelling else None
        return token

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
            has_bos = len(history) > 0 or ids[: len(self.bos)] == self.bos
            return ids if has_bos else self.bos + ids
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
        return last in self.added and self._restarts_after(last)

    def note_template(self, source: str, reply_header: Callable[[], str]) -> None:
        """Tells `adds_space_after` where a reply starts, given the chat template's `source`.

        A chat model starts its replies with a space as it does any text, whether or not its tokenizer would. A reply
        follows one of the template's control tokens, or the plain text that `reply_header` gives, if any.
        """
        self._reply_header = reply_header
        self._role_markers = frozenset(token for token, spelling in self.control.items() if spelling in source)

    def encode_between(
        self, before: int | None, text: str, after: int | None, *, as_text: frozenset[int], continuation: bool
    ) -> list[int]:
        """The ids that `text` has between the added tokens `before` and `after`. None stands for no such token.

        The added tokens in `as_text` are not matched: their spellings are encoded as plain text.
        """
        self._refuse_unencodable(text)
        if after is not None and self._entries[self.added[after]].lstrip:
            text = text.rstrip()
        if before is not None:
            if self._entries[self.added[before]].rstrip:
                text = text.lstrip()
            continuation = not self._restarts_after(before)
        return self._encode(text, as_text, continuation)

    @functools.cached_property
    def letter_ids(self) -> list[int]:
        """The ids of the text "a". Decoding a token behind them gives its text in the middle of a sentence."""
        return self._backend_encode(_LETTER, frozenset(), False)

    def encode_source(self, text: str) -> list[int]:
        """For an encoder: with whatever the tokenizer puts around a text, such as T5's end token."""
        self._refuse_unencodable(text)
        ids: list[int] = self.backend.encode(text).ids
        return ids

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        if self._byte_values:
            tokens = self._replace_invalid_bytes([token for token in tokens if special or token not in self.control])
        text: str = self.backend.decode(tokens, skip_special_tokens=not special)
        return text

    def token_bytes(self, token: int) -> bytes:
        """What it adds in the middle of a text, which may be part of a character. A control token is spelt out."""
        if token not in self._known_bytes:
            self._known_bytes[token] = self._bytes_of(token)
        return self._known_bytes[token]

    def _bytes_of(self, token: int) -> bytes:
        if token in self._byte_values:
            return bytes([self._byte_values[token]])
        if token in self.control:
            return self.control[token].encode()
        piece = self.backend.id_to_token(token)
        if piece is None:
            return b""
        text = self.decode([*self.letter_ids, token]).removeprefix(self.decode(self.letter_ids))
        if "\ufffd" in text and all(symbol in _BYTE_OF_SYMBOL for symbol in piece):
            return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece)
        return text.encode()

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

    def _replace_invalid_bytes(self, tokens: list[int]) -> list[int]:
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

    def _restarts_after(self, added_token: int) -> bool:
        """Whether text after this token is encoded like the start of a text, with any space that goes before one."""
        return self._encode(self.added[added_token] + _LETTER) == [added_token, *self.letter_ids]

    def _ends_with_reply_header(self, history: History) -> bool:
        header = self._reply_header()[-_HEADER_CHARACTERS:] if self._reply_header else ""
        if not header:
            return False
        recent = [int(token) for token in history[-4 * _HEADER_CHARACTERS :]]  # a character is at most 4 tokens
        return self.decode(recent, special=True).endswith(header)

    def _is_start(self, history: History) -> bool:
        return len(history) <= len(self.bos) and list(history) in ([], self.bos)

    def _encode(self, text: str, as_text: frozenset[int] = frozenset(), continuation: bool = False) -> list[int]:
        """A continuation gets no leading space. From its first added token on, the tokenizer's usual rules hold."""
        if not continuation or not self._adds_space:
            return self._encode_spelling_out(text, as_text, continuation=False)
        for match in self._separators.finditer(text):
            if self.backend.token_to_id(match[0]) in as_text:
                continue
            head = text[: match.start()]
            tail = text[match.start() :]
            if self._entries[match[0]].lstrip:
                head = head.rstrip()
            head_ids = self._encode_spelling_out(head, as_text, continuation=True)
            return head_ids + self._encode_spelling_out(tail, as_text, continuation=False)
        return self._encode_spelling_out(text, as_text, continuation=True)

    def _encode_spelling_out(self, text: str, as_text: frozenset[int], continuation: bool) -> list[int]:
        """Spells out the added tokens in `as_text`. Most texts hold none, and so need no variant for that."""
        ids = self._backend_encode(text, frozenset(), continuation)
        if as_text.isdisjoint(ids):
            return ids
        plain = list[int]()
        for token in self._backend_encode(text, as_text, continuation):
            if token in as_text and self.added[token] in text:  # it is also an ordinary piece of the vocabulary
                for character in self.added[token]:
                    plain += self._backend_encode(character, as_text, self._adds_space)
            else:
                plain.append(token)
        return plain

    def _backend_encode(self, text: str, as_text: frozenset[int], continuation: bool) -> list[int]:
        variant = self._variants.get((as_text, continuation))
        if variant is None:
            variant = self._variant(as_text, continuation)
            self._variants[as_text, continuation] = variant
        ids: list[int] = variant.encode(text, add_special_tokens=False).ids
        return ids

    def _variant(self, as_text: frozenset[int], continuation: bool) -> tokenizers.Tokenizer:
        """A copy of the backend that spells out `as_text`, and for a `continuation` adds no leading space.

        Changing the backend itself would race with other threads, and users can see it.
        """
        source = self._source
        if continuation or not as_text <= self._control_ids:
            spec = json.loads(source)
            if continuation:
                for part in ("normalizer", "pre_tokenizer"):
                    spec[part] = _without_leading_space(spec.get(part))
            for entry in spec["added_tokens"]:
                entry["special"] = entry["special"] or self.backend.token_to_id(entry["content"]) in as_text
            source = json.dumps(spec)
        variant = parse(source)
        variant.encode_special_tokens = bool(as_text)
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
        model = self.backend.model
        text = _LETTER + character  # so that the character is in the middle of a text
        if not isinstance(model, tokenizers.models.BPE) or model.unk_token or model.byte_fallback:
            return False
        if self.backend.normalizer is not None:
            text = self.backend.normalizer.normalize_str(text)
        if self.backend.pre_tokenizer is not None:
            text = "".join(piece for piece, _ in self.backend.pre_tokenizer.pre_tokenize_str(text))
        return any(model.token_to_id(symbol) is None for symbol in text.replace(_LETTER, "", 1))

    def _leading_tokens(self) -> list[int]:
        """The BOS tokens: as the config's add_bos_token says, or else what the post-processor puts before a text."""
        wanted = self.config.add_bos_token
        spelling = self.config.named.get("bos_token")
        if wanted is False:
            return []
        if wanted and spelling:
            token = self.backend.token_to_id(spelling)
            if token is not None:
                return [token]
        encoding = self.backend.encode(_LETTER)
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
