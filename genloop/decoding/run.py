"""One generation. Its loop has two moves: `compute` gets logits, and `Run.advance` chooses and appends one token.

A `Stream` alternates them for one run, and the scheduler for many. A pass may look ahead over a draft, which holds a
grammar's forced tokens and then a drafter's chain or tree. Its rows serve for as long as the chosen tokens follow it.
By default the sampler chooses each by itself, so the output is the same with any draft or none.
"""

import copy
import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any, NoReturn, Self

from numpy.typing import NDArray

from genloop import arguments
from genloop.core.context import Context
from genloop.core.logits import Prefill, draft_logits, last_outputs, next_logits
from genloop.core.state import SequenceState
from genloop.core.trees import Tree
from genloop.decoding.choosing import note_failure, picker_for
from genloop.decoding.drafts import DraftRequest
from genloop.decoding.options import Options
from genloop.decoding.output import Output
from genloop.decoding.results import Generation, Stats, Step
from genloop.decoding.speculation.speculator import Speculator, start_drafter
from genloop.errors import InputError
from genloop.runtime.device import Rows
from genloop.sampling.bitmask import is_allowed
from genloop.sampling.sampler import Journal, current_step, leave_step, top_logprobs, undo_step
from genloop.sampling.stateful import StatefulSampler, StatefulStep

_LEAST_SPARE = 16  # positions that a run is given in the cache beyond its sequence
_MAX_FORCED = 64  # of a grammar's tokens in one pass


class Run:
    def __init__(self, context: Context, state: SequenceState, options: Options, *, is_tried_out: bool = False) -> None:
        """With `is_tried_out`, `try_out` has started the drafter."""
        self.context = context
        self.state = state
        self.options = options
        self.output = Output(context, state, options)
        self.stats = Stats(prompt_tokens=state.uncached)
        self.draft: list[int] | Tree = []  # what follows the sequence in the next pass
        self.request: DraftRequest | None = None  # for a drafter that `compute` asks along with other runs'
        if not is_tried_out:
            start_drafter(options)
        self.speculator = None if options.drafter is None else Speculator(context, state, options, self.output)
        self._forced: list[int] = []  # the draft's first tokens, which are the grammar's
        self._rows: Sequence[Rows] | None = None  # the logits after the sequence, and after each node of the draft
        self._row = 0  # which of them follows the sequence as it is now
        self._pick = picker_for(context.device)
        # Asked once, since `isinstance` is slow for an abstract class.
        self._is_stateful = isinstance(options.sampler, StatefulSampler)
        self._passes_before = state.passes
        self._version = state.version  # any other means that someone else has changed the sequence
        self._opened_before = state.open_constraint  # for when all of its steps are taken back
        self._result: Generation | None = None
        if self.speculator:
            self.speculator.draw_seed()

    @property
    def finished(self) -> bool:
        return self.output.finish_reason is not None

    @property
    def has_logits(self) -> bool:
        return self._rows is not None

    @property
    def result(self) -> Generation | None:
        if self._result is None and self.finished:
            self._result = self.output.result(self.stats)
        return self._result

    @property
    def max_draft(self) -> int:
        """How many tokens a pass may hold beyond the sequence."""
        nodes = self.speculator.max_nodes if self.speculator else 0
        return max(nodes, _LEAST_SPARE) + (_MAX_FORCED if self.output.matcher else 0)

    @property
    def reads_whole_prompt(self) -> bool:
        """Whether its next pass computes every token, cached or not, since the drafter wants their hidden states."""
        return self.speculator is not None and self.speculator.needs_prompt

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
        """Chooses the draft for the next pass, or leaves a `request` for it."""
        matcher = self.output.matcher
        speculator = self.speculator
        if matcher is None and speculator is None:
            return
        try:
            room = self.output.room - 1  # the last token needs no logits after it
            forced = matcher.forced() if matcher and not self.reads_whole_prompt else []
            self.draft = self._forced = forced[: min(room, _MAX_FORCED)]
            if speculator:
                self.request = speculator.request(self._forced, room - len(self._forced))
                if self.request and speculator.batch_key is None:
                    started = time.perf_counter()
                    self.take_proposal(speculator.propose(self.request), time.perf_counter() - started)
        except BaseException:
            self.restore_matcher()
            raise

    def take_proposal(self, answer: Any, seconds: float) -> None:
        """The drafter's answer to `request`."""
        assert self.speculator
        assert self.request
        self.require_unchanged()
        self.speculator.take(self.request, answer, seconds, self._forced, self.stats)
        self.draft = self.speculator.draft.after(self._forced)
        self.request = None

    def restore_matcher(self) -> None:
        """For when planning has failed, since a matcher that was interrupted is of no more use."""
        if self.output.matcher and self.state.version == self._version:
            self._roll_back(len(self.output.steps))

    # After a pass.

    def take_logits(self, rows: Sequence[Rows], hidden: dict[str, NDArray[Any]], sequences: int) -> None:
        """`rows` is [1 + draft, vocab], and `hidden` has the drafter's outputs. The pass had that many `sequences`."""
        if self.speculator:
            if self.speculator.keeps_rows and isinstance(rows, list):
                # The sequence's own buffer, which is overwritten if a stop reads the next logits.
                with self.context.device.scope():
                    rows = [rows[0].copy()]
            first = len(self._forced)
            hidden = {name: array[first:] for name, array in hidden.items()}
            self.speculator.begin(rows[first:], hidden, sequences, self.stats)
        self._row = 0
        self._rows = rows
        self.stats.passes = self.state.passes - self._passes_before

    def advance(self, started: float) -> Step:
        """Chooses one token from logits that are there, and appends it. `started` is when the wait for it began.

        If it fails or is interrupted at any point, the sequence, the output and seeded samplers are as before.
        """
        state = self.state
        output = self.output
        steps_before = len(output.steps)
        version_before = self._version
        outer_journal = current_step.journal
        journal: Journal = {}
        is_chosen = False
        rows = self._rows
        row = self._row
        assert rows is not None
        speculator = self.speculator
        speculator_before = speculator.copy() if speculator and speculator.shapes_tokens else None
        try:
            self._rows = None
            current_step.journal = journal
            logits = rows[row]
            top = self._top_logprobs(logits) if self.options.top_logprobs else None
            token, logprob, stateful_step = self._choose(logits)
            leave_step(journal, outer_journal)
            is_chosen = True
            state.append(token)
            if stateful_step:
                stateful_step.keep_state()
            state.open_constraint = output.open_constraint
            self._version = state.version
            step = output.push(token, logprob, state.history(), top)
            if self.options.stops.callables:
                self.require_unchanged()
            if (self._forced or speculator) and self._follows_draft(token):
                self._rows = rows
            self._count_step(time.perf_counter() - started)
            return step
        except BaseException:
            self._rows = None
            undo_step(journal, outer_journal)
            # With more changes than this step's own, a callback has taken the sequence over, and the run is void.
            own_changes = 1 if is_chosen else 0
            if (is_chosen or output.matcher) and state.version <= version_before + own_changes:
                self._roll_back(steps_before)
            if speculator_before:  # another draft would give other tokens, so the retry goes on with this one
                self.speculator = speculator_before
                self._row = row
                self._rows = rows
            raise

    def _top_logprobs(self, logits: Rows) -> dict[int, float]:
        return top_logprobs(self.context.device.to_host(logits, copy=False), self.options.top_logprobs)

    def _choose(self, logits: Rows) -> tuple[int, float, StatefulStep | None]:
        allowed = self.output.allowed()
        sampler: Any = self.options.sampler
        chooser = self.speculator.chooser() if self.speculator and self._row >= len(self._forced) else None
        stateful_step = StatefulStep(sampler, self.state, allowed) if self._is_stateful else None
        try:
            token, logprob = self._pick(chooser or stateful_step or sampler, self.state.history(), logits, allowed)
        except Exception as error:
            if chooser is None or not callable(self.options.accept):
                note_failure(error, sampler, self.state)
            raise
        self.require_unchanged()
        if self.output.matcher and allowed is not None and not is_allowed(allowed, token):
            raise InputError(f"The sampler chose token {token}, whose logit the constraint had set to -inf.")
        return token, logprob, stateful_step

    def _follows_draft(self, token: int) -> bool:
        """Moves to the row after this token. False if the draft has none, which ends the pass for the drafter too."""
        forced = self._forced
        if self._row < len(forced):
            self._row += 1
            return token == forced[self._row - 1]
        if self.speculator is None:
            return False
        node = self.speculator.follow(token, self.stats)
        if node is None or self.finished:
            self.speculator.observe(self.stats)
            self.require_unchanged()
            return False
        self._row = len(forced) + 1 + node
        return True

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
            self.stats = copy.deepcopy(self.stats)  # a result that was handed out keeps its own
            try:
                self._roll_back(generated - steps)
            except BaseException:
                self._roll_back(generated - steps)
                raise

    def _roll_back(self, count: int) -> None:
        """Keeps `count` steps. A second interrupt in here leaves the versions apart, and the run refuses to go on."""
        state = self.state
        self._rows = None
        state.truncate(self.output.start + count)
        self.output.roll_back(count, state.history())
        opened = self.output.open_constraint
        if opened is not None and opened.start < state.length:
            state.open_constraint = opened
        elif not count:
            state.open_constraint = self._opened_before
        self.stats.new_tokens = count
        self._result = None
        self._version = state.version


def try_out(context: Context, state: SequenceState, options: Options) -> None:
    """Starts the drafter, and raises what a `Run` would for an unsuitable one or constraint. It draws no number."""
    output = Output(context, state, options)
    start_drafter(options)
    if options.drafter is not None:
        Speculator(context, state, options, output)


def compute(context: Context, runs: Sequence[Run], prefills: Sequence[Prefill] = ()) -> None:
    """Gets logits for runs that have made their plans, while the `prefills` cache some more of their prompts."""
    if len(runs) == 1 and not prefills and not runs[0].speculator and not runs[0].draft:
        runs[0].take_logits([next_logits(context, runs[0].state)], {}, 1)
        return
    _propose_together(runs)
    sharing = []
    for run in runs:
        if run.speculator and run.reads_whole_prompt:
            hidden = last_outputs(context, run.state, run.speculator.outputs, run.state.length)
            run.take_logits([next_logits(context, run.state)], hidden, 1)
        else:
            sharing.append(run)
    _compute_drafts(context, sharing, prefills)


def _propose_together(runs: Sequence[Run]) -> None:
    """Answers the runs' requests, with one call for all whose drafters have the same model."""
    groups: dict[Hashable, list[tuple[Run, DraftRequest]]] = {}
    for run in runs:
        if run.speculator and run.request:
            groups.setdefault(run.speculator.batch_key, []).append((run, run.request))
    for group in groups.values():
        requests = [request for _, request in group]
        started = time.perf_counter()
        answers = requests[0].drafter.propose_batch(requests)
        seconds = (time.perf_counter() - started) / len(group)
        for (run, _), answer in zip(group, answers, strict=True):
            try:
                run.take_proposal(answer, seconds)
            except BaseException:
                run.restore_matcher()
                raise


def _compute_drafts(context: Context, runs: Sequence[Run], prefills: Sequence[Prefill]) -> None:
    """One pass, whose time goes into the model's table if it serves a drafter and reads no prompt."""
    states = [run.state for run in runs]
    drafts = [run.draft for run in runs]
    outputs = [run.speculator.outputs if run.speculator else () for run in runs]
    is_decoding = not prefills and all(state.uncached == 1 for state in states)
    started = time.perf_counter()
    blocks: Sequence[Sequence[Rows]]
    if len(runs) == 1 and not (prefills or drafts[0] or outputs[0]):
        blocks = [[next_logits(context, states[0])]]
    else:
        blocks = draft_logits(context, states, drafts, prefills, outputs)
    if is_decoding and any(run.speculator for run in runs):
        seconds = time.perf_counter() - started
        context.pass_cost.add(len(runs), sum(map(len, blocks)), sum(state.length for state in states), seconds)
    for run, rows, names in zip(runs, blocks, outputs, strict=True):
        kept = run.state.kept_outputs
        run.take_logits(rows, {name: kept.arrays[name] for name in names} if kept else {}, len(runs))


class Stream:
    """Yields a `Step` for each token. The sequence always ends with the last token that was yielded and not rewound.

    One thread reads a stream, and any may cancel it. So does the end of a `with` block.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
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
