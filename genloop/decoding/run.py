"""One generation. Its loop has two moves: `compute` gets logits, and `Run.advance` chooses and appends one token.

A `Stream` alternates them for one run, and the scheduler for many. A pass may look ahead over a draft, which holds a
grammar's forced tokens and a drafter's guesses. Its rows serve for as long as the sampler picks the drafted tokens by
itself, so the output is the same with any draft or none.
"""

import dataclasses
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NoReturn, Self, cast

import numpy as np

from genloop import arguments
from genloop.core.content import token_ids
from genloop.core.context import Context
from genloop.core.logits import Prefill, draft_logits, next_logits
from genloop.core.state import SequenceState
from genloop.decoding.choosing import note_failure, picker_for
from genloop.decoding.options import Options
from genloop.decoding.output import Output
from genloop.decoding.results import Generation, Stats, Step
from genloop.decoding.speculation import MAX_DRAFT, Pacer
from genloop.errors import InputError
from genloop.runtime.device import Rows
from genloop.sampling.bitmask import is_allowed
from genloop.sampling.sampler import Journal, current_step, top_logprobs
from genloop.sampling.stateful import StatefulSampler, StatefulStep

_MAX_FORCED = 64  # of a grammar's tokens in one pass


class Run:
    def __init__(self, context: Context, state: SequenceState, options: Options) -> None:
        self.context = context
        self.state = state
        self.options = options
        self.output = Output(context, state, options)
        if hasattr(options.drafter, "start_run"):
            cast(Any, options.drafter).start_run(context, state)
        self.stats = Stats(prompt_tokens=state.uncached)
        self.draft: deque[int] = deque()  # what follows the sequence in the next pass, or still follows it in the last
        self._rows: deque[Rows] = deque()  # the logits after the sequence, and then after each token of `draft`
        self._forced = 0  # how many of the draft's first tokens are the grammar's, not the drafter's
        self._probe: int | None = None  # a guess that is compared with the next token, without being computed
        self._pacer = None
        if options.drafter is not None:
            timed = not context.chunking_can_change_tokens(state)
            length = options.draft_tokens
            if length is None and not context.device.appends_chunks:  # each drafted token would cost a whole step
                length = 0
            self._pacer = Pacer(context.pass_cost, length, timed=timed)
        self._pick = picker_for(context.device)
        # Asked once, since `isinstance` is slow for an abstract class.
        self._is_stateful = isinstance(options.sampler, StatefulSampler)
        self._passes_before = state.passes
        self._version = state.version  # any other means that someone else has changed the sequence
        self._result: Generation | None = None

    @property
    def finished(self) -> bool:
        return self.output.finish_reason is not None

    @property
    def has_logits(self) -> bool:
        return bool(self._rows)

    @property
    def result(self) -> Generation | None:
        if self._result is None and self.finished:
            self._result = self.output.result(self.stats)
        return self._result

    @property
    def max_draft(self) -> int:
        """How many tokens a pass may hold beyond the sequence."""
        return MAX_DRAFT + (_MAX_FORCED if self.output.matcher else 0)

    def require_unchanged(self) -> None:
        self.context.require_open(self.state)
        if self.state.version != self._version:
            raise InputError("The sequence was changed while it was being generated into. Start a new stream.")

    # Before a pass.

    def reuse_prefix(self) -> None:
        """Comes before its first pass, so that `prompt_tokens` counts only what is computed."""
        self.context.reuse_prefix(self.state)
        if not self.output.steps:
            self.stats.prompt_tokens = self.state.uncached

    def plan(self) -> None:
        """Chooses the draft for the next pass."""
        try:
            self._plan()
        except BaseException:
            if self.output.matcher and self.state.version == self._version:
                self._roll_back(len(self.output.steps))  # a matcher that was interrupted is of no more use
            raise

    def _plan(self) -> None:
        matcher = self.output.matcher
        room = self.output.room - 1  # the last token needs no logits after it
        draft = matcher.forced()[: min(room, _MAX_FORCED)] if matcher else []
        self._forced = len(draft)
        self._probe = None
        if self._pacer and room > len(draft):
            length = min(self._pacer.length(), room - len(draft))
            if length:
                draft += self._propose(self._pacer, draft, length)
                if matcher and len(draft) > self._forced:
                    draft = matcher.valid_part(draft)
            elif not draft and self._pacer.may_probe():
                guesses = self._propose(self._pacer, [], 1, probe=True)
                self._probe = guesses[0] if guesses else None
        self.draft = deque(draft)

    def _propose(self, pacer: Pacer, forced: list[int], limit: int, *, probe: bool = False) -> list[int]:
        assert self.options.drafter is not None
        history = self.state.history()
        if forced:
            history = np.concatenate([history, forced])
            history.flags.writeable = False
        started = time.perf_counter()
        proposal = self.options.drafter.propose(history, limit)
        try:
            ids: list[int] = token_ids(() if proposal is None else proposal, self.context.vocab_size).tolist()
        except InputError as error:
            raise InputError(f"The drafter's proposal is wrong. {error}") from error
        pacer.record_proposal(len(ids[:limit]), time.perf_counter() - started, probe=probe)
        self.require_unchanged()
        return ids[:limit]

    # After a pass.

    def take_logits(self, rows: Sequence[Rows], seconds: float | None) -> None:
        """`rows` is [1 + draft, vocab]. `seconds` is this run's share of the pass, or None if that read a prompt."""
        if self._pacer and seconds is not None:
            self._pacer.record_pass(len(self.draft), seconds)
        self._rows = deque(rows)
        self.stats.passes = self.state.passes - self._passes_before
        self.stats.drafted += max(len(self.draft) - self._forced, 0)

    def advance(self, started: float) -> Step:
        """Chooses one token from logits that are there, and appends it. `started` is when the wait for it began.

        If it fails or is interrupted at any point, the sequence, the output and seeded samplers are as before.
        """
        state = self.state
        output = self.output
        steps_before = len(output.steps)
        version_before = self._version
        outer_journal = current_step.journal  # a sampler may itself generate, on another sequence
        journal: Journal = {}
        is_chosen = False
        try:
            rows = self._rows
            self._rows = deque()
            current_step.journal = journal
            logits = rows.popleft()
            top = self._top_logprobs(logits) if self.options.top_logprobs else None
            token, logprob, stateful_step = self._choose(logits)
            current_step.journal = outer_journal
            is_chosen = True
            state.append(token)
            if stateful_step:
                stateful_step.keep_state()
            state.open_constraint = output.open_constraint
            self._version = state.version
            step = output.push(token, logprob, state.history(), top)
            if self.options.stops.callables:
                self.require_unchanged()
            if self._follows_draft(token):
                self._rows = rows
            self._count_step(time.perf_counter() - started)
            return step
        except BaseException:
            current_step.journal = outer_journal
            self._rows = deque()
            for source, position in journal.items():
                source.rewind(position)
            # With more changes than this step's own, a callback has taken the sequence over, and the run is void.
            own_changes = 1 if is_chosen else 0
            if (is_chosen or output.matcher) and state.version <= version_before + own_changes:
                self._roll_back(steps_before)
            raise

    def _top_logprobs(self, logits: Rows) -> dict[int, float]:
        return top_logprobs(self.context.device.to_host(logits, copy=False), self.options.top_logprobs)

    def _choose(self, logits: Rows) -> tuple[int, float, StatefulStep | None]:
        allowed = self.output.allowed()
        sampler: Any = self.options.sampler
        stateful_step = StatefulStep(sampler, self.state, allowed) if self._is_stateful else None
        try:
            token, logprob = self._pick(stateful_step or sampler, self.state.history(), logits, allowed)
        except Exception as error:
            note_failure(error, sampler, self.state)
            raise
        self.require_unchanged()
        if self.output.matcher and allowed is not None and not is_allowed(allowed, token):
            raise InputError(f"The sampler chose token {token}, whose logit the constraint had set to -inf.")
        return token, logprob, stateful_step

    def _follows_draft(self, token: int) -> bool:
        """Whether the draft's next token is this one, so that the next row of logits is valid."""
        drafted = self.draft.popleft() if self.draft else None
        guess = self._probe if drafted is None else drafted
        if self._forced:
            self._forced -= 1
        elif self._pacer and guess is not None:
            self._pacer.record_verdict(token == guess)
            self.stats.accepted += token == drafted
        return token == drafted

    def _count_step(self, seconds: float) -> None:
        stats = self.stats
        stats.new_tokens = len(self.output.steps)
        if not stats.first_token_seconds:
            stats.first_token_seconds = seconds
        else:
            stats.decode_seconds += seconds

    # Going back.

    def rewind(self, steps: int) -> None:
        """Drops its last tokens, also once it has finished. An interrupt leaves that done in whole or not at all."""
        self.require_unchanged()
        generated = len(self.output.steps)
        if not 0 <= steps <= generated:
            raise InputError(
                f"Cannot rewind by {steps} tokens: this generation has {generated}, so pass 0 to {generated}. "
                "To go back further, rewind the sequence and start a new stream."
            )
        if steps:
            self.stats = dataclasses.replace(self.stats)  # a result that was handed out keeps its own
            try:
                self._roll_back(generated - steps)
            except BaseException:
                self._roll_back(generated - steps)
                raise

    def _roll_back(self, count: int) -> None:
        """Keeps `count` steps. A second interrupt in here leaves the versions apart, and the run refuses to go on."""
        state = self.state
        self._rows = deque()
        state.truncate(self.output.start + count)
        self.output.roll_back(count, state.history())
        opened = self.output.open_constraint
        if opened is not None and opened.start < state.length:
            state.open_constraint = opened
        self.stats.new_tokens = count
        self._result = None
        self._version = state.version


def compute(context: Context, runs: Sequence[Run], prefills: Sequence[Prefill] = ()) -> None:
    """Gets logits for runs that have made their plans, while the `prefills` cache some more of their prompts."""
    started = time.perf_counter()
    if len(runs) == 1 and not prefills and not runs[0].draft:
        run = runs[0]
        is_decoding = run.state.uncached == 1
        row = next_logits(context, run.state)
        run.take_logits([row], time.perf_counter() - started if is_decoding else None)
        return
    is_decoding = not prefills and max((run.state.uncached for run in runs), default=0) == 1
    blocks = draft_logits(context, [run.state for run in runs], [list(run.draft) for run in runs], prefills)
    seconds_per_row = (time.perf_counter() - started) / max(sum(map(len, blocks)), 1)
    for run, rows in zip(runs, blocks, strict=True):
        run.take_logits(rows, seconds_per_row * len(rows) if is_decoding else None)


class Stream:
    """Yields a `Step` for each token. The sequence always ends with the last token that was yielded and not rewound.

    One thread reads a stream, and any may cancel it. So does the end of a `with` block.
    """

    def __init__(self, run: Run, sequence: object = None) -> None:
        self._run = run
        self._sequence = sequence  # the public one, which must not count as dropped while its stream lives
        self._closed = False
        self._is_cancelled = False
        self._is_stepping = False
        self._lock = threading.RLock()  # held for a step, so that `cancel` can wait for its end

    def __repr__(self) -> str:
        output = self._run.output
        status = output.finish_reason or ("closed" if self._closed else "open")
        return f"<Stream of {len(output.steps)} tokens, {status}: {arguments.abridged(output.text)}>"

    def __reduce__(self) -> NoReturn:
        raise InputError("A stream cannot be pickled or copied. Use seq.save, or start another on seq.fork().")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Step:
        run = self._run
        with self._lock:
            if self._is_stepping:
                raise _in_a_step("advance", "To look ahead, generate on seq.fork().")
            if self._is_cancelled:
                run.output.cancel()  # the thread that asked for it may still be waiting for the lock
            if run.output.finish_reason or self._closed:
                raise StopIteration
            run.require_unchanged()
            started = time.perf_counter()
            try:
                self._is_stepping = True
                if not run.has_logits:
                    if not run.stats.passes:
                        run.reuse_prefix()
                    run.plan()
                    compute(run.context, [run])
                step = run.advance(started)
                self._is_stepping = False
            except BaseException as error:  # an interrupt could skip a `finally`
                self._is_stepping = False
                if isinstance(error, StopIteration):  # from a user's callback: it must not pass for the stream's end
                    raise RuntimeError("A sampler, drafter or stop raised StopIteration.") from error
                raise
        return step

    @property
    def text(self) -> str:
        """The text so far, after any rewinds. What may still become a character or a stop string is not in it yet."""
        return self._run.output.text

    @property
    def result(self) -> Generation | None:
        """The whole generation, or None until the last step has been yielded."""
        return self._run.result

    @arguments.explains_options
    def rewind(self, n: int) -> None:
        """Drops this generation's last `n` tokens. It then goes on from there, even if it had finished.

        The text, the stops, the constraint and a sampler's states follow. Random numbers do not, so a retry differs.
        """
        steps = arguments.integer("n", n)
        with self._lock:
            if self._is_stepping:
                raise _in_a_step("rewind", "Rewind in the loop that reads the stream.")
            if self._closed or self._is_cancelled:
                raise InputError("This stream was closed or cancelled. Rewind the sequence, and start a new one.")
            self._run.rewind(steps)

    def cancel(self) -> Generation:
        """Ends it for good, with what it has. From another thread, it first waits for a step that is under way."""
        self._cancel()
        result = self.result
        assert result is not None
        return result

    def _cancel(self) -> None:
        was_cancelled = self._is_cancelled
        self._is_cancelled = True  # before the lock, which a busy reader could take again and again
        with self._lock:
            if self._is_stepping:
                self._is_cancelled = was_cancelled
                raise _in_a_step("cancel", "To end it from within, pass a callable as stop=.")
            self._run.output.cancel()

    def close(self) -> None:
        """Ends the stream early and without a result, as a generator's `close` does."""
        self._closed = True

    def finish(self) -> Generation:
        """Runs to the end."""
        for _ in self:
            pass
        if self.result is None:
            raise InputError("This stream was closed before its end. Start a new one to generate more.")
        return self.result


def _in_a_step(action: str, remedy: str) -> InputError:
    return InputError(
        f"This stream is in the middle of a step, so its own sampler, drafter or stop cannot {action} it. {remedy}"
    )
