"""`SuffixDrafter`, and its memory of earlier outputs. repeats.py does the searching and the voting."""

import copy
import itertools
import sys
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from numpy.typing import ArrayLike

from genloop import arguments
from genloop.core.content import token_ids
from genloop.core.context import Context
from genloop.core.state import SequenceState
from genloop.decoding.drafts import Draft
from genloop.drafters.repeats import BREAK, LONGEST_MATCH, Index, Match, as_text, confidence, continuation, search
from genloop.errors import InputError

_LEAST_CHANCE = 0.04  # that a token is reached and kept, below which no pass is cheap enough
_REMEMBERED = 1 << 16  # tokens of earlier outputs
_UNINDEXED = 1 << 11  # how many of the latest may wait to be indexed
_FOLLOWED = 64  # generations at a time
_LONGEST_STRIDE = 128  # a history that has grown by more since the last proposal was given a new prompt


class SuffixDrafter:
    """Proposes what followed the last tokens before: in the history, in its own earlier outputs, and in `corpus`.

    `corpus` holds texts or lists of ids. It remembers its last 65,536 tokens of output. Threads may share one.
    """

    @arguments.explains_options
    def __init__(self, corpus: Iterable[str | ArrayLike] = ()) -> None:
        members = arguments.items("corpus", corpus, "texts or of lists of token ids")
        self._corpus = _Corpus([_checked_document(member) for member in members])
        self.forget()

    def __repr__(self) -> str:
        count = len(self._corpus.documents)
        return f"<{type(self).__name__} with a corpus of {count}>" if count else arguments.as_call(self)

    def without_memory(self) -> Self:
        """One with the same corpus that remembers no output. It drafts where a draft could change the tokens."""
        twin = copy.copy(self)
        twin.forget()
        return twin

    def forget(self) -> None:
        """Drops what earlier generations have taught it."""
        self._memory = _Memory()
        self._vocab_size = sys.maxunicode  # the least of its models', since each may be offered another's output

    def start_run(self, context: Context, state: SequenceState) -> None:
        self._corpus.prepare(context)
        self._vocab_size = min(self._vocab_size, context.vocab_size)

    def propose(self, tokens: ArrayLike, limit: int) -> Draft:
        history = as_text(tokens)
        matches = search(history, history) + self._memory.recall(history) + self._corpus.index.search(history)
        ids = []
        confidences = []
        chance = 1.0
        for token, features in itertools.islice(continuation(matches), max(limit, 0)):
            sureness = confidence(features)
            chance *= sureness
            if chance < _LEAST_CHANCE or token >= self._vocab_size:
                break
            ids.append(token)
            confidences.append(sureness)
        return Draft(ids, confidence=confidences)


def _checked_document(document: Any) -> str | list[int]:
    if isinstance(document, str):
        return document
    if not isinstance(document, Iterable):
        raise InputError(f"corpus must hold texts or lists of token ids, not {document!r}. Write corpus=[ids].")
    try:
        ids: list[int] = token_ids(document, sys.maxunicode).tolist()
    except InputError as error:
        raise InputError(f"corpus must hold texts or lists of token ids. {error}") from error
    return ids


class _Corpus:
    """Documents, and their index. Texts join that once a model's tokenizer is known."""

    def __init__(self, documents: list[str | list[int]]) -> None:
        self.documents = documents
        self.index = _index_of([document for document in documents if not isinstance(document, str)])
        self._largest_id = max((max(each, default=0) for each in documents if not isinstance(each, str)), default=0)
        self._has_texts = any(isinstance(document, str) for document in documents)
        self._encoded_by: object = None  # a tokenizer's fingerprint

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.documents,)

    def prepare(self, context: Context) -> None:
        if self._largest_id >= context.vocab_size:
            raise InputError(
                f"The drafter's corpus holds the id {self._largest_id}, but this model's ids end at "
                f"{context.vocab_size - 1}. Encode it with this model, or pass texts."
            )
        tokenizer = context.tokenizer
        if self._has_texts and self._encoded_by != tokenizer.fingerprint:
            self.index = _index_of(
                [tokenizer.encode(each) if isinstance(each, str) else each for each in self.documents]
            )
            self._encoded_by = tokenizer.fingerprint


def _index_of(documents: list[Any]) -> Index:
    return Index(BREAK.join(map(as_text, documents)))


class _Generated(NamedTuple):
    """What one generation has added to its history so far, after the last few tokens that were there before."""

    start: int  # the position of `text` in that history
    text: str
    is_new: bool  # whether it holds more than those few


class _Memory:
    """Learns outputs from the histories that it is shown: what a history gains between two proposals was generated.

    An output is stored when a history comes that continues none. Until then, its own history has it.
    """

    def __init__(self) -> None:
        self._outputs: list[_Generated] = []  # of the generations that may still go on, the latest first
        self._recent = ""
        self._older = Index()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def recall(self, history: str) -> list[Match]:
        with self._lock:
            self._follow(history)
            recent = self._recent
            older = self._older
        return (search(recent, history) if recent else []) + older.search(history)

    def _follow(self, history: str) -> None:
        outputs = self._outputs
        for index, (start, text, is_new) in enumerate(outputs):
            gained = len(history) - start - len(text)
            if 0 <= gained <= _LONGEST_STRIDE and len(text) < _UNINDEXED and history.startswith(text, start):
                outputs[index] = _Generated(start, history[start:], is_new or gained > 0)
                return
        stored = "".join(BREAK + output.text for output in reversed(outputs) if output.is_new)
        ends = [_ending(output.start, output.text) for output in outputs[: _FOLLOWED - 1]]
        self._outputs = [_ending(0, history), *ends]
        self._recent += stored
        if len(self._recent) > _UNINDEXED:
            self._older = Index((self._older.text + self._recent)[-_REMEMBERED:])
            self._recent = ""


def _ending(start: int, text: str) -> _Generated:
    """The end of a text that begins at `start`, as an output that has nothing new yet."""
    kept = text[-LONGEST_MATCH:]
    return _Generated(start + len(text) - len(kept), kept, is_new=False)
