"""A tree of tokens that may follow a sequence, and what a sequence keeps of one that has been computed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from genloop import arguments
from genloop.arrays import Tokens
from genloop.errors import InputError
from genloop.executor.conditioning import Conditioning
from genloop.kv.cache import Slot
from genloop.runtime.device import Rows

MAX_NODES = 256


class Path(NamedTuple):
    """From the root to a leaf."""

    nodes: list[int]
    shared: int  # how many of them are on the path before it too


@dataclass(frozen=True)
class Tree:
    tokens: list[int]
    parents: list[int]  # each is below its own index, and -1 stands for the sequence's end

    @classmethod
    def chain(cls, tokens: list[int]) -> "Tree":
        return cls(tokens, list(range(-1, len(tokens) - 1)))

    def __len__(self) -> int:
        return len(self.tokens)

    def paths(self, *, first_children_last: bool = False) -> list[Path]:
        """In depth-first order, so that the paths through a node are neighbours. An empty tree has an empty one."""
        children: dict[int, list[int]] = {}
        for node, parent in enumerate(self.parents):
            children.setdefault(parent, []).append(node)
        paths = []
        pending = [Path([], 0)]
        while pending:
            nodes, shared = pending.pop()
            below = children.get(nodes[-1] if nodes else -1, [])
            if not below:
                paths.append(Path(nodes, shared))
            order = below if first_children_last else below[::-1]  # the last on the stack is visited first
            pending += [Path([*nodes, child], shared if child == order[-1] else len(nodes)) for child in order]
        return paths

    def follow(self, tokens: Tokens) -> tuple[int, int]:
        """The length of the longest beginning of these tokens that is a path, and its last node, or -1."""
        ahead = tokens[: len(self)].tolist()
        depths = {-1: 0}
        for node, parent in enumerate(self.parents):
            depth = depths.get(parent, len(ahead))
            if depth < len(ahead) and ahead[depth] == self.tokens[node]:
                depths[node] = depth + 1
        deepest = max(depths, key=depths.__getitem__)
        return depths[deepest], deepest


@dataclass(frozen=True, eq=False)
class KeptTree:
    """It holds while the sequence keeps its first `length` tokens, and serves as far as the sequence follows a path."""

    length: int
    tree: Tree
    conditioning: Conditioning
    logits: Rows  # [1 + nodes, vocab]
    rows: dict[int, int]  # each node's row of `logits`, and the sequence's own under -1
    slots: dict[int, Slot]  # on a cache of blocks, for each node: a slot that holds its path

    def row_at_end(self, history: Tokens, conditioning: Conditioning) -> Rows | None:
        """[vocab]: the logits after these tokens, if they are here."""
        length, node = self._follow(history, conditioning)
        return self.logits[self.rows[node]] if length == len(history) else None

    def branch_taken(self, history: Tokens, conditioning: Conditioning) -> tuple[int, Slot] | None:
        """How many of these tokens a slot of its own holds, and that slot."""
        length, node = self._follow(history, conditioning)
        return (length, self.slots[node]) if node in self.slots else None

    def _follow(self, history: Tokens, conditioning: Conditioning) -> tuple[int, int]:
        if conditioning is not self.conditioning:  # the same ids may have come with an image
            return self.length, -1
        depth, node = self.tree.follow(history[self.length :])
        return self.length + depth, node


def checked_tree(tokens: list[int], parents: Any) -> Tree:
    listed = [arguments.integer("A parent", parent) for parent in arguments.items("parents", parents, "indices")]
    if len(listed) != len(tokens):
        raise InputError(f"There are {len(tokens)} tokens and {len(listed)} parents. Give each token one.")
    if len(listed) > MAX_NODES:
        raise InputError(f"A tree may have {MAX_NODES} nodes, and this has {len(listed)}. Ask in several calls.")
    for node, parent in enumerate(listed):
        if not -1 <= parent < node:
            raise InputError(f"Node {node} has the parent {parent}. Name an earlier node, or -1 for the sequence.")
    return Tree(tokens, listed)
