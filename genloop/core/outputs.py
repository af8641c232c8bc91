"""The extra outputs that a state keeps: those at its last token, and at each token of a draft after it."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from genloop.arrays import Tokens
from genloop.core.trees import Tree
from genloop.executor.conditioning import Conditioning


@dataclass(frozen=True, eq=False)
class KeptOutputs:
    """They hold while the sequence keeps its first `length` tokens, and follow it as far as it takes the draft."""

    length: int
    arrays: dict[str, NDArray[Any]]  # by name: [1 + draft, ...]. Forks share them, so they are never written
    draft: Tree
    conditioning: Conditioning

    def at_end(self, name: str, history: Tokens, conditioning: Conditioning) -> NDArray[Any] | None:
        """That output at the last of these tokens, if it is here."""
        taken = history[self.length :]
        depth, node = self.draft.follow(taken)
        if name not in self.arrays or depth < len(taken):
            return None
        if len(taken) and conditioning is not self.conditioning:  # the same ids may have come with an image
            return None
        return self.arrays[name][1 + node, ...]
