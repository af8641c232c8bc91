"""How far a constraint has got, for one run of tokens."""

import json
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from genloop.errors import InputError, ModelError
from genloop.text.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokenizer: LLTokenizer
    eos_ids: tuple[int, ...]


class _PlainText:
    """A tokenizer as llguidance takes one. Its own turns forced text that spells a control token into that token."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_id: int) -> None:
        size = max(size, tokenizer.backend.get_vocab_size())
        parsed = LLTokenizer(_known_form(tokenizer), size, eos_id, slices=[])
        self.tokens = [parsed.decode_bytes([token]) for token in range(size)]
        self.special_token_ids = [token for token in range(size) if parsed.is_special_token(token)]
        self.eos_token_id = eos_id
        self._tokenizer = weakref.proxy(tokenizer)  # which is the key that this is kept under

    def __call__(self, text: str | bytes) -> list[int]:
        plain = text.decode() if isinstance(text, bytes) else text
        return list(self._tokenizer.encode(plain, special=False, continuation=True))


def _known_form(tokenizer: Tokenizer) -> str:
    """llguidance does not know a Metaspace decoder, such as T5's. It knows the steps that mean the same."""
    source: str = tokenizer.backend.to_str()
    if not isinstance(decoder := tokenizer.backend.decoder, tokenizers.decoders.Metaspace):
        return source
    spaces = {"type": "Replace", "pattern": {"String": decoder.replacement}, "content": " "}
    steps = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    return json.dumps(json.loads(source) | {"decoder": steps})


_VOCABULARIES: weakref.WeakKeyDictionary[Tokenizer, Vocabulary] = weakref.WeakKeyDictionary()


def vocabulary_of(tokenizer: Tokenizer, size: int, eos_ids: tuple[int, ...]) -> Vocabulary:
    """Built once for a model. An end token that is ordinary text, such as a full stop, stays text."""
    if tokenizer not in _VOCABULARIES:
        ends = tuple(token for token in eos_ids if token in tokenizer.control) or tokenizer.eos_ids or eos_ids
        if not ends:
            raise ModelError("This model has no end token, which a constraint needs. Set eos_token_id in its config.")
        try:
            wrapper = TokenizerWrapper(_PlainText(tokenizer, size, ends[0]))
            _VOCABULARIES[tokenizer] = Vocabulary(LLTokenizer(wrapper, eos_token=list(ends)), ends)
        except ValueError as error:
            raise ModelError(
                f"llguidance cannot use this model's tokenizer, so constraints do not work: {error}"
            ) from error
    return _VOCABULARIES[tokenizer]


class Matcher:
    def __init__(self, state: LLMatcher, tokenizer: LLTokenizer, eos_ids: tuple[int, ...]) -> None:
        self._state, self._tokenizer, self.eos_ids = state, tokenizer, eos_ids
        self._tokens: list[int] = []

    def copy(self) -> "Matcher":
        twin = Matcher(self._state.deep_copy(), self._tokenizer, self.eos_ids)
        twin._tokens = list(self._tokens)
        return twin

    @property
    def exhausted(self) -> bool:
        """Whether only an end token can follow."""
        return self._state.is_stopped()

    @property
    def text(self) -> str:
        return self._tokenizer.decode_str(
            [token for token in self._tokens if not self._tokenizer.is_special_token(token)]
        )

    def allowed(self) -> NDArray[np.uint32]:
        mask = np.frombuffer(self._state.compute_bitmask(), np.uint32).copy()
        self._raise_if_failed()
        return mask

    def consume(self, tokens: Sequence[int]) -> None:
        self._state.consume_tokens(list(tokens))
        self._raise_if_failed()
        self._tokens += tokens

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._state.compute_ff_tokens()

    def valid_part(self, tokens: list[int]) -> list[int]:
        return tokens[: self._state.validate_tokens(tokens)]

    def _raise_if_failed(self) -> None:
        if self._state.is_error():
            cause = _explained(self._state.get_error().splitlines()[0])
            raise InputError(f"The constraint cannot go on after {self.text[-60:]!r}: {cause}")


def _explained(reason: str) -> str:
    """llguidance's reason. Forced text that the tokenizer turns into its unknown token fails against itself."""
    if forced := re.search(r"forced bytes: got '(.+?)'; applying 'ÿ'", reason):
        needed = repr(forced[1]) if forced[1].isascii() else "a character"
        return f"it needs {needed}, which this model's vocabulary cannot spell. Use another constraint or model."
    if "NoExtensionBias" in reason:
        return "no token of this model's vocabulary fits there. Use another constraint or model."
    return f"{reason}. Simplify it."
