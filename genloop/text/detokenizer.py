"""Decodes a token at a time, without emitting half a character or losing a space."""

import copy

from genloop.arrays import shared_length
from genloop.text.tokenizer import History, Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4  # the most bytes of one character
_SEARCHED_TOKENS = 32  # how far back in the history those context tokens are looked for


class Detokenizer:
    """A token's text depends on what precedes it, so each is decoded behind a few earlier ones.

    That window may start inside a character, which spoils only text that has been given out already.
    """

    def __init__(self, tokenizer: Tokenizer, history: History, *, is_held: bool = False) -> None:
        """With `is_held`, the unfinished character that ends the history has yet to be given out."""
        self._tokenizer = tokenizer
        self._window: list[int] = []  # replaced and never changed, so copies can share it
        self._shown = ""  # the window's text, as far as it has been given out
        self._held = is_held  # whether the window ends in an unfinished character that is not in `_shown`
        if not tokenizer.adds_space_after(history):  # else the next text decodes like the start of one
            recent = map(int, history[-_SEARCHED_TOKENS:])
            visible = [token for token in recent if not tokenizer.is_silent(token)]
            if not visible and len(history) > _SEARCHED_TOKENS:
                visible = tokenizer.letter_ids
            self._restart_window(visible)

    def copy(self) -> "Detokenizer":
        return copy.copy(self)

    @property
    def settled(self) -> bool:
        """Whether all the text of the tokens so far has been given out."""
        return not self._held

    def push(self, token: int) -> str:
        """The text that `token` completes. A control token has none, unless it is markup (see markup.py)."""
        tokenizer = self._tokenizer
        if token in tokenizer.markup:
            text = self.flush() + tokenizer.markup[token]
            self._restart_window([] if tokenizer.adds_space_after([token]) else tokenizer.letter_ids)
            return text
        if tokenizer.is_silent(token):
            return ""
        self._window = [*self._window, token]
        text = tokenizer.decode(self._window)
        new = self._beyond_shown(text.removesuffix(_REPLACEMENT))  # only the last one can still become a character
        self._held = text.endswith(_REPLACEMENT) and self._shown != text
        if len(self._window) > 2 * _CONTEXT_TOKENS:
            self._restart_window(self._window)
        return new

    def flush(self) -> str:
        """What was held back: U+FFFD for a character that never ended."""
        if not self._held:
            return ""
        self._shown += _REPLACEMENT
        self._held = False
        return _REPLACEMENT

    def _restart_window(self, tokens: list[int]) -> None:
        """The last few of `tokens` become the window, and their text counts as shown."""
        self._window = tokens[-_CONTEXT_TOKENS:]
        text = self._tokenizer.decode(self._window)
        self._shown = text.removesuffix(_REPLACEMENT) if self._held else text

    def _beyond_shown(self, text: str) -> str:
        """The part of the window's `text` that is new. From here on it counts as shown."""
        shown = len(self._shown) if text.startswith(self._shown) else shared_length(self._shown, text)
        new = text[shown:]
        if new:
            self._shown = text
        return new
