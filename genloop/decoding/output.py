"""What one generation has produced: its text, its constraint's state, and whether it has ended. Beams copy it."""

import copy
from typing import TYPE_CHECKING, Self

import numpy as np

from genloop.arrays import Tokens
from genloop.core.context import Context
from genloop.core.state import OpenConstraint, SequenceState
from genloop.decoding.options import Options
from genloop.decoding.results import FinishReason, Generation, Stats, Step, note_spellings
from genloop.sampling.bitmask import Bitmask, allow_all, forbid
from genloop.text.detokenizer import Detokenizer
from genloop.text.stops import StopFinder

if TYPE_CHECKING:
    from genloop.sampling.matcher import Matcher

_CHECKPOINT_STEPS = 16


class Output:
    def __init__(self, context: Context, state: SequenceState, options: Options) -> None:
        context.require_tokens(state)
        options.stops.require_in_vocabulary(context.vocab_size)
        self.steps: list[Step] = []
        self.start = state.length  # the position of the first new token
        self.matcher: Matcher | None = None
        self.open_constraint: OpenConstraint | None = None  # for the sequence, so that a later call can go on
        self._options = options
        self._tokenizer = context.tokenizer
        self._vocab_size = context.vocab_size
        self._eos_ids = context.eos_ids
        self._max_steps = min(options.max_tokens, (options.max_length or context.max_length) - self.start)
        history = state.history()
        if options.constraint is not None:
            from genloop.sampling.vocabulary import vocabulary_of

            self._vocabulary = vocabulary_of(self._tokenizer, self._vocab_size, self._eos_ids)
            self._eos_ids = self._vocabulary.eos_ids
            opened = state.open_constraint
            if opened is None or opened.constraint is not options.constraint or history[-1] in self._eos_ids:
                opened = OpenConstraint(options.constraint, self.start)
            self.open_constraint = opened
        self.finish_reason = self._limit_reached(0)
        self._detokenizer = Detokenizer(self._tokenizer, history, is_held=options.is_inside_character)
        self._stops = options.stops.finder(self._tokenizer.control)
        self._held_at_cancel = ""  # text that no step has given out
        # The text's state after 0 steps and after every `_CHECKPOINT_STEPS` more, as far as `roll_back` has come by.
        self._checkpoints = [self._checkpoint()]
        self._open_matcher(history)

    def _open_matcher(self, history: Tokens) -> None:
        """Takes the constraint's state at the end of `history` from the sequence, or else builds it from the tokens."""
        opened = self.open_constraint
        constraint = self._options.constraint
        if opened is None or constraint is None:
            return
        self.matcher = opened.matcher
        if self.matcher is None:
            leading_space = self._tokenizer.adds_space_after(history[: opened.start])
            self.matcher = constraint.matcher(self._vocabulary, leading_space=leading_space)
            self.matcher.consume(history[opened.start :].tolist())
            self.open_constraint = OpenConstraint(constraint, opened.start, self.matcher)

    def _checkpoint(self) -> tuple[Detokenizer, StopFinder]:
        return self._detokenizer.copy(), copy.copy(self._stops)

    def roll_back(self, count: int, history: Tokens) -> None:
        """Keeps the first `count` steps, which `history` ends with, and builds all other state again from them."""
        del self.steps[count:]
        self.finish_reason = self._limit_reached(0)
        if self.open_constraint is not None:
            self.open_constraint = OpenConstraint(self.open_constraint.constraint, self.open_constraint.start)
        self._open_matcher(history)
        del self._checkpoints[count // _CHECKPOINT_STEPS + 1 :]
        detokenizer, stops = self._checkpoints[-1]
        self._detokenizer = detokenizer.copy()
        self._stops = copy.copy(stops)
        first = (len(self._checkpoints) - 1) * _CHECKPOINT_STEPS
        for number, step in enumerate(self.steps[first:], first + 1):
            self._stops.push(self._detokenizer.push(step.token), step.token, armed=number >= self._options.min_tokens)
            if number % _CHECKPOINT_STEPS == 0:
                self._checkpoints.append(self._checkpoint())

    def copy(self) -> Self:
        twin: Self = copy.copy(self)
        twin.steps = list(self.steps)
        twin.matcher = self.matcher.copy() if self.matcher else None
        twin.open_constraint = None
        twin._detokenizer = self._detokenizer.copy()
        twin._stops = copy.copy(self._stops)
        twin._checkpoints = list(self._checkpoints)
        return twin

    @property
    def room(self) -> int:
        """How many more tokens there may be."""
        return self._max_steps - len(self.steps)

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps) + self._held_at_cancel

    def allowed(self) -> Bitmask | None:
        """The tokens that may come next, or None for all."""
        return self._allowed(self.matcher, len(self.steps))

    def allowed_after(self, tokens: list[int]) -> Bitmask | None:
        """What `allowed` would be after these tokens. If the constraint forbids them, that is no token."""
        matcher = self.matcher
        if matcher and tokens:
            if len(matcher.valid_part(tokens)) < len(tokens):
                return np.zeros_like(allow_all(self._vocab_size))
            matcher = matcher.copy()
            matcher.consume(tokens)
        return self._allowed(matcher, len(self.steps) + len(tokens))

    def _allowed(self, matcher: "Matcher | None", count: int) -> Bitmask | None:
        allowed = matcher.allowed() if matcher else None
        if not self._may_end(matcher, count):
            allowed = forbid(allow_all(self._vocab_size) if allowed is None else allowed, self._eos_ids)
        return allowed

    def _may_end(self, matcher: "Matcher | None", count: int) -> bool:
        """A constraint that has nothing left to say overrides `min_tokens`."""
        return count >= self._options.min_tokens or bool(matcher and matcher.exhausted)

    def push(self, token: int, logprob: float, history: Tokens, top_logprobs: dict[int, float] | None = None) -> Step:
        """`history` ends with the token."""
        count = len(self.steps) + 1
        stops = self._options.stops
        armed = count >= self._options.min_tokens  # whether stops count yet
        reason: FinishReason | None
        if token in self._eos_ids and self._may_end(self.matcher, count - 1):
            text = ""
            reason = "eos"
        elif armed and token in stops.ids:
            if self.matcher:
                self.matcher.consume([token])
            text = ""
            reason = "stop"
        else:
            if self.matcher:
                self.matcher.consume([token])
            text = self._detokenizer.push(token)
            reason = self._limit_reached(count)
        for wants_to_stop in stops.callables:
            if wants_to_stop(history) and armed and reason != "eos":
                reason = "stop"
        if reason:
            text += self._detokenizer.flush()
        text = self._stops.push(text, None if reason == "eos" else token, armed=armed)
        if self._stops.found:
            reason = "stop"
        elif reason:
            text += self._stops.flush()
        step = Step(token, text, logprob, top_logprobs or {})
        self.steps.append(step)
        self.finish_reason = reason
        return step

    def cancel(self) -> None:
        """Ends it here, with the text that `max_tokens` would have left. It is safe to repeat after an interrupt."""
        if self.finish_reason is None:
            detokenizer, stops = self._checkpoint()
            armed = len(self.steps) >= self._options.min_tokens
            self._held_at_cancel = stops.push(detokenizer.flush(), armed=armed) + stops.flush()
            self.finish_reason = "cancelled"

    def result(self, stats: Stats, score: float | None = None) -> Generation:
        assert self.finish_reason
        constraint = self._options.constraint
        parsed = None
        if constraint is not None and self.matcher and self.finish_reason == "eos":
            parsed = constraint.parse(self.matcher.text)
        tokens = tuple(step.token for step in self.steps)
        logprobs = tuple(step.logprob for step in self.steps)
        tops = [step.top_logprobs for step in self.steps] if self._options.top_logprobs else []
        result = Generation(self.text, tokens, logprobs, self.finish_reason, stats, parsed, score, tops)
        note_spellings(result, self._tokenizer.token_bytes)
        return result

    def _limit_reached(self, count: int) -> FinishReason | None:
        if count < self._max_steps:
            return None
        return "length" if count >= self._options.max_tokens else "context"
