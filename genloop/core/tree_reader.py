"""Turns a tree into requests for logits: one with branches on a cache of blocks, and one for each path elsewhere."""

from collections.abc import Iterator

import numpy as np

from genloop.arrays import Tokens
from genloop.core.context import Context
from genloop.core.logits_request import LogitsRequest
from genloop.core.outputs import KeptOutputs
from genloop.core.state import SequenceState
from genloop.core.trees import KeptTree, Path, Tree
from genloop.executor.outputs import Outputs
from genloop.executor.passes import Chunk
from genloop.kv.cache import Slot
from genloop.runtime.device import Rows


class TreeReader:
    """Either way each node is computed once. Rows are kept in the order in which they are computed."""

    def __init__(self, context: Context, state: SequenceState, tree: Tree, names: tuple[str, ...]) -> None:
        """The tree is not empty. `names` are the extra outputs that are wanted."""
        self._context = context
        self._state = state
        self._tree = tree
        self._names = names
        self._paths = tree.paths()
        depth = max(len(path.nodes) for path in self._paths)
        state.require_room(depth)
        request = LogitsRequest(state, state.history(), outputs=Outputs(names, range(0)) if names else None)
        self._in_one_pass = context.takes_branches(request, state.length + depth)
        if not self._in_one_pass:  # the last path stays in the cache, and the first children are the likeliest
            self._paths = tree.paths(first_children_last=True)
        order = [-1, *(node for path in self._paths for node in path.nodes[path.shared :])]
        self._rows = {node: row for row, node in enumerate(order)}
        self._logits = context.device.new_rows(len(order), context.vocab_size)
        self._outputs: list[Outputs] = []
        self._slots: dict[int, Slot] = {}

    def requests(self) -> Iterator[LogitsRequest]:
        """Each must be evaluated before the next is asked for."""
        state = self._state
        first, *others = self._paths
        known = None if self._names else state.known_logits()
        if known is not None:
            with self._context.device.scope():
                self._logits[0] = known
        request = self._request(first, has_root=known is None)
        if self._in_one_pass:
            request.branches = [self._branch(path) for path in others]
            yield request
        else:
            yield request
            yield from map(self._request, others)

    def finish(self) -> Rows:
        """[1 + nodes, vocab], in the tree's own order. The state keeps the rest."""
        state = self._state
        order = [self._rows[node] for node in range(-1, len(self._tree))]
        if self._names:
            joined = {name: np.concatenate([part.arrays[name] for part in self._outputs]) for name in self._names}
            arrays = {name: array[order] for name, array in joined.items()}
            state.kept_outputs = KeptOutputs(state.length, arrays, self._tree, state.conditioning)
        with self._context.device.scope():
            logits = self._context.device.frozen(self._logits)
            state.kept_tree = KeptTree(state.length, self._tree, state.conditioning, logits, self._rows, self._slots)
            return logits[order]

    def _request(self, path: Path, *, has_root: bool = False) -> LogitsRequest:
        state = self._state
        state.write_ahead(self._tokens(path))
        tokens = state.ids[: state.length + len(path.nodes)]
        return LogitsRequest(state, tokens, *self._results(path, has_root=has_root))

    def _branch(self, path: Path) -> Chunk:
        state = self._state
        slot = Slot()
        self._slots |= dict.fromkeys(path.nodes[path.shared :], slot)
        history = np.concatenate([state.history(), self._tokens(path)])
        start = state.length + path.shared
        return Chunk(slot, state.conditioning, history, start, *self._results(path), is_branch=True)

    def _tokens(self, path: Path) -> Tokens:
        return np.array([self._tree.tokens[node] for node in path.nodes], np.int64)

    def _results(self, path: Path, *, has_root: bool = False) -> tuple[Rows, Outputs | None]:
        """Where the logits and the outputs of the path's own nodes go."""
        count = len(path.nodes) - path.shared + has_root
        last_row = self._rows[path.nodes[-1]]
        rows = self._logits[last_row + 1 - count : last_row + 1]
        if not self._names:
            return rows, None
        end = self._state.length + len(path.nodes)
        self._outputs.append(Outputs(self._names, range(end - count, end)))
        return rows, self._outputs[-1]
