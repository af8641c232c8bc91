"""Presents a model's tokenizer to llguidance: each token's bytes, and the ids for text that a grammar forces."""

import contextlib
import json
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from genloop.errors import InputError, ModelError
from genloop.text.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_MAX_KEPT_TEXTS = 32
_UNANSWERED = ()


class _Encodings(defaultdict[str, Sequence[int]]):
    """What llguidance calls to encode forced text: a table from text to ids.

    A text that it lacks gets the entry `_UNANSWERED`. `Vocabulary.forced_tokens` then fills that in, and asks again.

    The call runs no Python code, because llguidance turns any exception there, even a Ctrl-C, into a failed grammar.
    llguidance's own tokenizer will not do: it turns forced text that spells a control token into that token, takes any
    added <token> for a control token, and applies normalizers that change the text.
    """

    is_tokenizer_wrapper = True
    bos_token_id = None
    __call__ = defaultdict.__getitem__

    def __init__(self, tokens: list[bytes], special: set[int], eos_id: int) -> None:
        super().__init__(tuple)
        self.tokens = tokens
        self.special_token_ids = sorted(special)
        self.eos_token_id = eos_id


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: tuple[int, ...]) -> None:
        size = max(size, tokenizer.backend.get_vocab_size())
        parsed = LLTokenizer(_known_form(tokenizer), size, eos_ids[0], slices=[])
        spellings = [parsed.decode_bytes([token]) for token in range(size)]
        special = {token for token in range(size) if parsed.is_special_token(token)} | tokenizer.control.keys()
        self.added: dict[str, int] = {}  # the added tokens that are text, such as <think>, by spelling
        for token, entry in tokenizer.backend.get_added_tokens_decoder().items():
            if token in tokenizer.control or token in eos_ids:
                continue
            if byte := _BYTE_TOKEN.fullmatch(entry.content):
                spellings[token] = bytes.fromhex(byte[1])
            else:
                self.added[entry.content] = token
            special.discard(token)
        self.eos_ids = eos_ids
        self.starts_with_space = _starts_with_space(spellings)  # a bitmask
        self._spellings = spellings
        self._special = special
        self._ids = {spelling: token for token, spelling in enumerate(spellings) if token not in special}
        self._longest = max(map(len, self._ids))
        self._encoder = weakref.proxy(tokenizer)  # a strong reference would keep its entry in _VOCABULARIES alive
        self._encodings = _Encodings(spellings, special, eos_ids[0])
        self._lock = threading.RLock()
        self.tokenizer = LLTokenizer(self._encodings, eos_token=list(eos_ids))  # type: ignore[arg-type]

    def forced_tokens(self, state: LLMatcher) -> list[int]:
        """The tokens that the grammar forces next. It asks llguidance until no text is missing from the table."""
        encodings = self._encodings
        with self._lock:
            if len(encodings) > _MAX_KEPT_TEXTS or _UNANSWERED in encodings.values():
                encodings.clear()
            while True:
                tokens = state.compute_ff_tokens()
                missing = [text for text, ids in encodings.items() if ids == _UNANSWERED]
                if not missing:
                    return tokens
                for text in missing:
                    encodings[text] = self._encode(text)

    def mask(self, state: LLMatcher) -> NDArray[np.uint32]:
        with self._lock:
            self.forced_tokens(state)  # the mask depends on them
            return np.frombuffer(state.compute_bitmask(), np.uint32).copy()

    def _encode(self, text: str) -> list[int]:
        """The tokenizer's own ids, if they spell the text exactly. NFC or a token that strips spaces can change it."""
        exact = text.encode()
        with contextlib.suppress(InputError):
            ids: list[int] = self._encoder.encode(text, special=False, continuation=True)
            if self._special.isdisjoint(ids) and b"".join(self._spellings[token] for token in ids) == exact:
                return ids
        return self._encode_longest_first(exact)

    def _encode_longest_first(self, text: bytes) -> list[int]:
        ids = []
        start = 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                character = text.decode()[len(text[:start].decode(errors="ignore"))]
                raise InputError(
                    f"The constraint cannot go on: it needs {character!r}, which this model's vocabulary cannot spell. "
                    "Use another constraint or model."
                )
            ids.append(self._ids[text[start:end]])
            start = end
        return ids


def _known_form(tokenizer: Tokenizer) -> str:
    """The tokenizer's JSON. llguidance does not know a Metaspace decoder, such as T5's, so equal steps replace it."""
    source: str = tokenizer.backend.to_str()
    decoder = tokenizer.backend.decoder
    if not isinstance(decoder, tokenizers.decoders.Metaspace):
        return source
    spaces = {"type": "Replace", "pattern": {"String": decoder.replacement}, "content": " "}
    steps = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    return json.dumps(json.loads(source) | {"decoder": steps})


def _starts_with_space(spellings: list[bytes]) -> NDArray[np.uint32]:
    bits = [spelling.startswith(b" ") for spelling in spellings]
    bits += [False] * (32 - len(bits) % 32)  # llguidance's masks have a bit to spare
    return np.packbits(bits, bitorder="little").view(np.uint32)


_VOCABULARIES: weakref.WeakKeyDictionary[Tokenizer, Vocabulary] = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: Tokenizer, size: int, eos_ids: tuple[int, ...]) -> Vocabulary:
    """Built once for a model. An end token that is ordinary text, such as a full stop, stays text."""
    if tokenizer not in _VOCABULARIES:
        added = tokenizer.backend.get_added_tokens_decoder()
        markers = tokenizer.control.keys() | {token for token in added if added[token].content.startswith("<")}
        ends = tuple(token for token in eos_ids if token in markers) or tokenizer.eos_ids or eos_ids
        if not ends:
            raise ModelError("This model has no end token, which a constraint needs. Set eos_token_id in its config.")
        try:
            _VOCABULARIES[tokenizer] = Vocabulary(tokenizer, size, ends)
        except ValueError as error:
            raise ModelError(
                f"llguidance cannot use this model's tokenizer, so constraints do not work: {error}"
            ) from error
    return _VOCABULARIES[tokenizer]
