"""One generation in progress: given a row of logits, it chooses, appends, and decides whether to go on."""

from genloop.core.sequence import CachedSequence
from genloop.decoding.options import Options
from genloop.decoding.results import FinishReason, Generation, Stats, Step
from genloop.errors import InputError
from genloop.runtime.device import Rows
from genloop.sampling.picker import allow_all, forbid, picker_for
from genloop.text.detokenizer import Detokenizer
from genloop.text.stops import StopFinder


class Run:
    def __init__(self, sequence: CachedSequence, options: Options) -> None:
        sequence._require_tokens()
        self.sequence, self.options = sequence, options
        self.steps: list[Step] = []
        self.stats = Stats(prompt_tokens=len(sequence) - sequence._slot.cached)
        self._eos_ids = sequence._context.eos_ids
        self._picker = picker_for(sequence._context.device)
        self._version = sequence._version
        self._detokenizer = Detokenizer(sequence._tokenizer, sequence._history())
        self._stops = StopFinder(options.stop)
        self.finish_reason = self._limit_reached(0)

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @property
    def result(self) -> Generation | None:
        if self.finish_reason is None:
            return None
        tokens, logprobs = tuple(step.token for step in self.steps), tuple(step.logprob for step in self.steps)
        return Generation(self.text, tokens, logprobs, self.finish_reason, self.stats)

    def require_unchanged(self) -> None:
        self.sequence._require_open()
        if self.sequence._version != self._version:
            raise InputError("The sequence was changed while it was being generated into. Start a new stream.")

    def advance(self, logits: Rows) -> Step:
        """Takes one step from the logits that follow the sequence. They are not written to."""
        allowed = None
        if len(self.steps) < self.options.min_tokens:
            allowed = forbid(allow_all(len(logits)), self._eos_ids)
        token, score = self._picker.pick(self.options.sampler, self.sequence._history(), logits, allowed)
        self.require_unchanged()
        self.sequence.append(token)
        count = len(self.steps) + 1
        reason: FinishReason | None
        if token in self._eos_ids and count > self.options.min_tokens:
            text, reason = "", "eos"
        else:
            text, reason = self._detokenizer.push(token), self._limit_reached(count)
        text = self._stops.push(
            text + (self._detokenizer.flush() if reason else ""), armed=count >= self.options.min_tokens
        )
        if self._stops.found:
            reason = "stop"
        elif reason:
            text += self._stops.flush()
        self.steps.append(Step(token, text, score))
        self.stats.new_tokens, self.finish_reason, self._version = count, reason, self.sequence._version
        return self.steps[-1]

    def _limit_reached(self, count: int) -> FinishReason | None:
        if count >= self.options.max_tokens:
            return "length"
        return "context" if len(self.sequence) >= self.sequence._context.length else None
