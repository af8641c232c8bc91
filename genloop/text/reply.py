"""Finds a generated reply in a conversation that was rendered again, so that a chat can keep the reply's tokens.

Encoding the reply's text need not give the tokens that the model chose, and other tokens would miss the cache.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from genloop.text.detokenizer import Detokenizer
from genloop.text.tokenizer import History, Tokenizer


@dataclass(frozen=True, slots=True)
class Reply:
    tokens: NDArray[np.int64]  # all that were generated, with any end token or stop string
    text: str  # as it was shown
    boundaries: list[tuple[int, int]]  # (characters, tokens) so far, after each token that ends a character
    lost_space: bool  # whether the first token has a space that the text leaves out

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: History, tokens: Sequence[int], text: str) -> "Reply":
        detokenizer = Detokenizer(tokenizer, prompt)
        boundaries = []
        characters = 0
        for count, token in enumerate(tokens, 1):
            piece = detokenizer.push(token)
            characters += len(piece)
            if piece and detokenizer.settled:
                boundaries.append((characters, count))
        first = tokens[:1]
        in_a_text = tokenizer.decode([*tokenizer.letter_ids, *first])
        lost_space = tokenizer.adds_space_after(prompt) and in_a_text.endswith(" " + tokenizer.decode(first))
        return cls(np.array(tokens, np.int64), text, boundaries, lost_space)

    def found_in(self, rendered: str, start: int) -> tuple[int, int]:
        """How many characters from `start` on are this reply, and how many of its tokens spell them.

        A template may trim a reply's end, and put its first space back. After any other change, no token counts.
        """
        is_space_restored = self.lost_space and rendered.startswith(" ", start) and not self.text.startswith(" ")
        space = 1 if is_space_restored else 0
        for text in (self.text, self.text.rstrip()):
            if rendered.startswith(text, start + space):
                index = bisect.bisect_right(self.boundaries, len(text), key=lambda boundary: boundary[0])
                if index:
                    characters, count = self.boundaries[index - 1]
                    return space + characters, count
        return 0, 0
