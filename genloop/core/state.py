"""A sequence as data: its tokens, its conditioning, and how many of its positions the cache holds.

Nothing here runs the model. Appending records tokens, and rewinding lowers a length. The methods order their
assignments so that an interrupt between any two loses only work.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from genloop.arrays import Tokens, shared_length
from genloop.core.outputs import KeptOutputs
from genloop.core.trees import KeptTree
from genloop.errors import ContextLengthError
from genloop.executor.conditioning import UNCONDITIONED, Conditioning, ImageSpan, TokenInputs
from genloop.kv.cache import Slot
from genloop.kv.prefixes import PrefixKeys
from genloop.runtime.device import Rows


@dataclass(frozen=True, eq=False)
class CheckedContent:
    """What is appended, once it has been encoded and checked. Its positions count from its own first token."""

    ids: Tokens
    images: tuple[ImageSpan, ...] = ()
    token_inputs: TokenInputs = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class OpenConstraint:
    """Says that the sequence ends inside this constraint's output, so that a later generation can go on with it."""

    constraint: object
    start: int  # the position at which that output began
    matcher: Any = None  # its state at the sequence's end, if that is known. Only this sequence may advance it


class SamplerState(NamedTuple):
    """A stateful sampler's state after a token that it chose. These form a list, whose tail forks share."""

    length: int  # of the sequence, with that token
    key: object  # stands for the sampler
    value: Any
    earlier: "SamplerState | None"


class SequenceState:
    """One thread uses a state at a time. `slot.cached` says how many of its tokens the cache holds."""

    def __init__(
        self, context_length: int, conditioning: Conditioning = UNCONDITIONED, watched_outputs: tuple[str, ...] = ()
    ) -> None:
        self._context_length = context_length
        self.ids: Tokens = np.empty(64, np.int64)  # the tokens. Past `length` it may hold a draft, which is cached too
        self.length = 0
        self.conditioning = conditioning
        self.slot = Slot()
        self.watched_outputs = watched_outputs  # extra outputs that are computed along with the logits

        # Values that are kept for a position, each with the length at which it was computed.
        self.kept_logits: tuple[int, Rows] | None = None  # [vocab]
        self.kept_outputs: KeptOutputs | None = None
        self.kept_tree: KeptTree | None = None
        self.open_constraint: OpenConstraint | None = None
        self.sampler_states: SamplerState | None = None  # the latest

        self.version = 0  # counts changes of the tokens, so that a generation can tell that someone else made one
        self.passes = 0  # how many it has been in
        self.prefix_group = 0  # unless 0, it shares cached prefixes only with states that have the same number
        self.catch_up: Callable[[], None] | None = None  # set while an `engine.run()` with no loop is outstanding
        self.closed = False

    @property
    def uncached(self) -> int:
        """How many of its tokens have yet to be computed."""
        cached = self.slot.cached
        if self.kept_tree is not None and (branch := self.kept_tree.branch_taken(self.history(), self.conditioning)):
            cached = max(cached, branch[0])
        return max(self.length - cached, 0)

    def history(self) -> Tokens:
        """A read-only view of the tokens."""
        view = self.ids[: self.length]
        view.flags.writeable = False
        return view

    def known_logits(self) -> Rows | None:
        """[vocab]: the read-only row after the last token, if it is kept."""
        kept = self.kept_logits  # each is read once, since another thread may close the model
        if kept is not None and kept[0] == self.length:
            return kept[1]
        tree = self.kept_tree
        return None if tree is None else tree.row_at_end(self.history(), self.conditioning)

    def prefix_keys(self) -> PrefixKeys:
        return self.conditioning.prefix_keys(self.history())

    def append(self, token: int) -> None:
        """Adds one id, which the caller has checked."""
        length = self.length
        ids = self.ids
        if length >= len(ids) or length >= self._context_length:
            self.extend(CheckedContent(np.array([token], np.int64)))
            return
        slot = self.slot
        if slot.cached > length and ids[length] != token:  # the cache holds a draft that guessed wrongly
            slot.cached = length
        ids[length] = token
        self.version += 1
        self.open_constraint = None
        self.length = length + 1

    def extend(self, content: CheckedContent) -> None:
        self._extend(content.ids, self.conditioning.extended(self.length, content.images, content.token_inputs))

    def write_ahead(self, ids: Tokens) -> None:
        """Puts tokens past the sequence's end, where a pass can read them. They are not appended."""
        self.require_room(len(ids))
        end = self.length + len(ids)
        if end > len(self.ids):
            self.ids = np.resize(self.ids, 2 * end)
        cached = self.slot.cached
        if cached > self.length:  # an earlier draft stays cached for as long as these agree with it
            self.slot.cached = self.length + shared_length(self.ids[self.length : cached], ids)
        self.ids[self.length : end] = ids

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens, and what is cached of them."""
        self.version += 1
        self.slot.cached = min(self.slot.cached, length)
        if self.kept_logits is not None and self.kept_logits[0] > length:
            self.kept_logits = None
        if self.kept_outputs is not None and self.kept_outputs.length > length:
            self.kept_outputs = None
        if self.kept_tree is not None and self.kept_tree.length > length:
            self.kept_tree = None
        self.open_constraint = self._constraint_at(length)
        kept = self.sampler_states
        while kept is not None and kept.length > length:
            kept = kept.earlier
        self._set_content(self.conditioning.cut(length), length, kept)

    def sampler_state(self, key: object) -> SamplerState | None:
        """That sampler's latest state."""
        kept = self.sampler_states
        while kept is not None and kept.key is not key:
            kept = kept.earlier
        return kept

    def keep_sampler_state(self, key: object, value: Any) -> None:
        """That sampler's state after the last token."""
        self.sampler_states = SamplerState(self.length, key, value, self.sampler_states)

    def become(self, other: "SequenceState") -> None:
        """Takes another state's tokens and images, and keeps its own cache for as long as the two agree."""
        shared = shared_length(self.prefix_keys(), other.prefix_keys())
        if shared < self.length:
            self.truncate(shared)
        self._extend(other.history()[shared:], other.conditioning)

    def uncached_copy(self) -> "SequenceState":
        twin = SequenceState(self._context_length, self.conditioning, self.watched_outputs)
        twin.ids = self.ids.copy()
        twin.length = self.length
        twin.kept_outputs = self.kept_outputs
        twin.open_constraint = self._constraint_at(self.length)
        twin.sampler_states = self.sampler_states
        twin.prefix_group = self.prefix_group
        return twin

    def require_room(self, count: int) -> None:
        if self.length + count > self._context_length:
            raise ContextLengthError(
                f"{self.length} tokens and {count} more exceed the context length of {self._context_length}. "
                "Shorten the content, or rewind first."
            )

    def _extend(self, ids: Tokens, conditioning: Conditioning) -> None:
        if conditioning is not self.conditioning:  # a draft with the same ids has no images
            self.slot.cached = min(self.slot.cached, self.length)
        self.write_ahead(ids)
        if len(ids):
            self.version += 1
            self.open_constraint = None
        self._set_content(conditioning, self.length + len(ids), self.sampler_states)

    def _set_content(self, conditioning: Conditioning, length: int, sampler_states: SamplerState | None) -> None:
        """One without the others would put images or states at the wrong tokens, so an interrupt sets all again."""
        try:
            self.conditioning = conditioning
            self.sampler_states = sampler_states
            self.length = length
        except BaseException:
            self.conditioning = conditioning
            self.sampler_states = sampler_states
            self.length = length
            raise

    def _constraint_at(self, length: int) -> OpenConstraint | None:
        """The open constraint of the first `length` tokens. It has no matcher: that is rebuilt from the tokens."""
        opened = self.open_constraint
        if opened is None or opened.start >= length:
            return None
        return OpenConstraint(opened.constraint, opened.start)
