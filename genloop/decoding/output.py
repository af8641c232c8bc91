"""What one generation has produced: its text, its constraint's state, and whether it has ended. Beams copy it."""

import copy
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from genloop.core.sequence import CachedSequence
from genloop.decoding.options import Options
from genloop.decoding.results import FinishReason, Generation, Stats, Step
from genloop.sampling.picker import allow_all, forbid
from genloop.text.detokenizer import Detokenizer
from genloop.text.stops import StopFinder

if TYPE_CHECKING:
    from genloop.sampling.matcher import Matcher


class Output:
    def __init__(self, sequence: CachedSequence, options: Options) -> None:
        sequence._require_tokens()
        context = sequence._context
        self.steps: list[Step] = []
        self.matcher: Matcher | None = None
        self.constraint_start = len(sequence)
        self._options, self._vocab_size, self._eos_ids = options, context.vocab_size, context.eos_ids
        self._limit = min(options.max_tokens, context.length - len(sequence))
        self._detokenizer = Detokenizer(sequence._tokenizer, sequence._history())
        self._stops = StopFinder(options.stop)
        if options.constraint is not None:
            from genloop.sampling.matcher import vocabulary_of

            constraint, start = sequence._open_constraint or (None, 0)
            vocabulary = vocabulary_of(sequence._tokenizer, self._vocab_size, self._eos_ids)
            if constraint is not options.constraint or sequence._history()[-1] in vocabulary.eos_ids:
                start = len(sequence)
            self.matcher = options.constraint.matcher(
                vocabulary,
                leading_space=sequence._tokenizer.adds_space_after(sequence._history()[:start]),
            )
            self._eos_ids = self.matcher.eos_ids
            self.matcher.consume(sequence._history()[start:].tolist())
            self.constraint_start = start
        self.finish_reason = self._limit_reached(0)

    def copy(self) -> "Output":
        twin = copy.copy(self)
        twin.steps, twin.matcher = list(self.steps), self.matcher and self.matcher.copy()
        twin._detokenizer, twin._stops = self._detokenizer.copy(), copy.copy(self._stops)
        return twin

    @property
    def room(self) -> int:
        """How many more tokens there may be."""
        return self._limit - len(self.steps)

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    def allowed(self) -> NDArray[np.uint32] | None:
        """A bit for each token that may come next, or None for all."""
        allowed = self.matcher.allowed() if self.matcher else None
        if not self._may_end():
            allowed = forbid(allow_all(self._vocab_size) if allowed is None else allowed, self._eos_ids)
        return allowed

    def _may_end(self) -> bool:
        """A constraint that has nothing left to say overrides `min_tokens`."""
        return len(self.steps) >= self._options.min_tokens or bool(self.matcher and self.matcher.exhausted)

    def push(self, token: int, logprob: float) -> Step:
        count = len(self.steps) + 1
        reason: FinishReason | None
        if token in self._eos_ids and self._may_end():
            text, reason = "", "eos"
        else:
            if self.matcher:
                self.matcher.consume([token])
            text, reason = self._detokenizer.push(token), self._limit_reached(count)
        if reason:
            text += self._detokenizer.flush()
        text = self._stops.push(text, armed=count >= self._options.min_tokens)
        if self._stops.found:
            reason = "stop"
        elif reason:
            text += self._stops.flush()
        self.steps.append(Step(token, text, logprob))
        self.finish_reason = reason
        return self.steps[-1]

    def result(self, stats: Stats, score: float | None = None) -> Generation:
        assert self.finish_reason
        constraint, parsed = self._options.constraint, None
        if constraint is not None and self.matcher and self.finish_reason == "eos":
            parsed = constraint.parse(self.matcher.text)
        tokens, logprobs = tuple(step.token for step in self.steps), tuple(step.logprob for step in self.steps)
        return Generation(self.text, tokens, logprobs, self.finish_reason, stats, parsed, score)

    def _limit_reached(self, count: int) -> FinishReason | None:
        if count < self._limit:
            return None
        return "length" if count >= self._options.max_tokens else "context"
