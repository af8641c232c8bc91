"""Finds a generated reply in a conversation that was rendered again, so that a chat can keep the reply's tokens.

Encoding the reply's text need not give the tokens that the model chose, and other tokens would miss the cache.
"""

import bisect
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from genloop.arrays import Tokens
from genloop.text.detokenizer import Detokenizer
from genloop.text.tokenizer import History, Tokenizer


@dataclass(frozen=True, slots=True)
class Reply:
    tokens: Tokens  # all that were generated, with any end token or stop string
    text: str  # as it was shown
    boundaries: list[tuple[int, int]]  # (characters, tokens) so far, after each token that ends a character of `text`
    lost_space: bool  # whether the first token has a space that the text leaves out
    gap: str  # the template's spaces that its tokens decode to before the text

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, prompt: History, tokens: Tokens, text: str, eos_ids: Collection[int], gap: str
    ) -> "Reply":
        detokenizer = Detokenizer(tokenizer, prompt)
        boundaries = []
        spelt = gap + text
        characters = 0
        for count, token in enumerate(tokens.tolist(), 1):
            piece = detokenizer.push(token)
            if token in eos_ids or not spelt.startswith(piece, characters):
                break
            characters += len(piece)
            if piece and detokenizer.settled and characters > len(gap):
                boundaries.append((characters - len(gap), count))
        first = tokens[:1].tolist()
        in_a_text = tokenizer.decode([*tokenizer.letter_ids, *first])
        lost_space = tokenizer.adds_space_after(prompt) and in_a_text.endswith(" " + tokenizer.decode(first))
        return cls(tokens, text, boundaries, lost_space, gap)

    def found_in(self, rendered: str, start: int) -> tuple[int, int]:
        """How many characters from `start` on are this reply, and how many of its tokens spell them.

        A template may trim a reply's end, and put its first space back. After any other change, no token counts.
        """
        is_space_restored = self.lost_space and rendered.startswith(" ", start) and not self.text.startswith(" ")
        before = " " + self.gap if is_space_restored else self.gap
        for text in (self.text, self.text.rstrip()):
            if rendered.startswith(before + text, start):
                index = bisect.bisect_right(self.boundaries, len(text), key=lambda boundary: boundary[0])
                if index:
                    characters, count = self.boundaries[index - 1]
                    return len(before) + characters, count
        return 0, 0


def respelt(
    tokenizer: Tokenizer, encoded: Tokens, held: Tokens, separators: Collection[int]
) -> tuple[Tokens, NDArray[np.intp]]:
    """`encoded`, in the tokens of `held` for as long as the two have the same separators and the same text between.

    Also returns, for each of those tokens, the index in `encoded` that it stands for. They ascend.
    """
    ends = np.flatnonzero(np.isin(encoded, list(separators))) + 1
    held_ends = np.flatnonzero(np.isin(held, list(separators))) + 1
    sources: list[int] = []
    start = 0
    held_start = 0
    for end, held_end in zip(ends.tolist(), held_ends.tolist(), strict=False):
        ours = encoded[start:end].tolist()
        theirs = held[held_start:held_end].tolist()
        if ours != theirs and not _spell_the_same(tokenizer, ours, theirs):
            break
        sources += range(start, end) if ours == theirs else [start] * (len(theirs) - 1) + [end - 1]
        start = end
        held_start = held_end
    sources += range(start, len(encoded))
    return np.concatenate([held[:held_start], encoded[start:]]), np.array(sources, np.intp)


def _spell_the_same(tokenizer: Tokenizer, first: list[int], second: list[int]) -> bool:
    """Each is some text and then a separator. They are decoded behind a letter, so that a leading space counts."""
    if len(first) == 1 or first[-1] != second[-1]:
        return False
    letter = tokenizer.letter_ids
    return tokenizer.decode([*letter, *first[:-1]]) == tokenizer.decode([*letter, *second[:-1]])
