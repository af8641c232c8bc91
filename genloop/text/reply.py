"""A reply in the tokens that the model chose, which its text need not encode back to."""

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
    cuts: list[tuple[int, int]]  # wherever a character ends with a token: how many characters, and how many tokens
    lost_space: bool  # whether the first token has a space that the text leaves out

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: History, tokens: Sequence[int], text: str) -> "Reply":
        detokenizer = Detokenizer(tokenizer, prompt)
        cuts = []
        characters = 0
        for count, token in enumerate(tokens, 1):
            piece = detokenizer.push(token)
            characters += len(piece)
            if piece and detokenizer.settled:
                cuts.append((characters, count))
        first = tokens[:1]
        in_a_text = tokenizer.decode([*tokenizer.letter, *first])
        lost_space = tokenizer.adds_space_after(prompt) and in_a_text.endswith(" " + tokenizer.decode(first))
        return cls(np.array(tokens, np.int64), text, cuts, lost_space)

    def found_in(self, rendered: str, start: int) -> tuple[int, int]:
        """How many characters from `start` on are this reply, and how many of its tokens spell them.

        A template may trim a reply's end, and put its first space back. After any other change, no token counts.
        """
        space = int(self.lost_space and rendered.startswith(" ", start) and not self.text.startswith(" "))
        for text in (self.text, self.text.rstrip()):
            if rendered.startswith(text, start + space):
                index = bisect.bisect_right(self.cuts, len(text), key=lambda cut: cut[0])
                if index:
                    characters, count = self.cuts[index - 1]
                    return space + characters, count
        return 0, 0
