"""The decode loop's two moves, for one generation or many: `compute` gets logits, and `advance` takes a step.

A pass may look ahead over a draft. Its rows serve for as long as the sampler picks the drafted tokens by itself, so the
output is the same with any draft or none.
"""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from genloop.core.content import token_ids
from genloop.core.logits import read_ahead
from genloop.core.state import CachedSequence
from genloop.decoding.options import Options
from genloop.decoding.output import Output
from genloop.decoding.results import Generation, Stats, Step
from genloop.decoding.speculation import MAX_DRAFT, Pacer
from genloop.errors import InputError
from genloop.runtime.device import Rows
from genloop.sampling.bitmask import is_allowed, picker_for
from genloop.sampling.draws import Journal, current_step

_MAX_FORCED = 64


class Run:
    def __init__(self, sequence: CachedSequence, options: Options) -> None:
        self.sequence, self.options, self.output = sequence, options, Output(sequence, options)
        if check := getattr(options.drafter, "check_target", None):
            check(sequence)
        self.stats = Stats(prompt_tokens=sequence._uncached)
        self._picker = picker_for(sequence._context.device)
        self._pacer = None
        if options.drafter is not None:
            timed = not sequence._context.rounds_by_pass(sequence._slot)
            self._pacer = Pacer(sequence._context, options.draft_tokens, timed=timed)
        self._passes_before = sequence._slot.passes
        self._version = sequence._version
        self._rows: deque[Rows] = deque()  # the logits that follow the sequence, and then each token of `_draft`
        self._draft: deque[int] = deque()
        self._forced = 0  # how many of the draft's first tokens are the grammar's, not the drafter's
        self._guess: int | None = None  # a proposal that is compared with the next token, without being computed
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
    def most_ahead(self) -> int:
        """How many tokens a pass may hold beyond the sequence."""
        return MAX_DRAFT + _MAX_FORCED * bool(self.output.matcher)

    def require_unchanged(self) -> None:
        self.sequence._require_open()
        if self.sequence._version != self._version:
            raise InputError("The sequence was changed while it was being generated into. Start a new stream.")

    def plan(self) -> None:
        """Chooses the draft for the next pass."""
        try:
            self._plan()
        except BaseException:
            if self.output.matcher and self.sequence._version == self._version:
                self._roll_back(len(self.output.steps))  # a matcher that was interrupted is of no more use
            raise

    def _plan(self) -> None:
        matcher = self.output.matcher
        room = self.output.room - 1
        draft = matcher.forced()[: min(room, _MAX_FORCED)] if matcher else []
        self._forced = len(draft)
        self._guess = None
        if self._pacer and room > len(draft):
            length = min(self._pacer.length(), room - len(draft))
            if length:
                draft += self._propose(self._pacer, draft, length)
                draft = matcher.valid_part(draft) if matcher and len(draft) > self._forced else draft
            elif not draft and self._pacer.may_probe():
                self._guess = next(iter(self._propose(self._pacer, [], 1, probe=True)), None)
        self._draft = deque(draft)

    def _propose(self, pacer: Pacer, forced: list[int], limit: int, *, probe: bool = False) -> list[int]:
        assert self.options.drafter is not None
        history = self.sequence._history()
        if forced:
            history = np.concatenate([history, forced])
            history.flags.writeable = False
        started = time.perf_counter()
        proposal = self.options.drafter.propose(history, limit)
        try:
            ids: list[int] = token_ids(() if proposal is None else proposal, self.sequence._context.vocab_size).tolist()
        except InputError as error:
            raise InputError(f"The drafter's proposal is wrong. {error}") from error
        pacer.drafted(len(ids[:limit]), time.perf_counter() - started, probe=probe)
        self.require_unchanged()
        return ids[:limit]

    def advance(self, started: float) -> Step:
        """Chooses one token from logits that are there, and appends it. `started` is when the wait for it began.

        If it fails or is interrupted at any point, the sequence, the output and seeded samplers are as before.
        """
        sequence, output = self.sequence, self.output
        count = len(output.steps)
        version = self._version
        outer_journal = current_step.journal  # a sampler may itself generate, on another sequence
        journal: Journal = {}
        is_chosen = False
        try:
            rows = self._rows
            self._rows = deque()
            current_step.journal = journal
            token, score = self._choose(rows.popleft())
            current_step.journal = outer_journal
            is_chosen = True
            sequence.append(token)
            sequence._open_constraint = output.open_constraint
            self._version = sequence._version
            step = output.push(token, score, sequence._history())
            if self.options.stops.callables:
                self.require_unchanged()
            if self._follows_draft(token):
                self._rows = rows
            self._count_step(time.perf_counter() - started)
            return step
        except BaseException:
            current_step.journal = outer_journal
            self._rows = deque()
            for draws, drawn in journal.items():
                draws.rewind(drawn)
            # With more changes than this step's own, a callback has taken the sequence over, and the run is void.
            own_changes = 1 if is_chosen else 0
            if (is_chosen or output.matcher) and sequence._version <= version + own_changes:
                self._roll_back(count)
            raise

    def _choose(self, logits: Rows) -> tuple[int, float]:
        allowed = self.output.allowed()
        token, score = self._picker.pick(self.options.sampler, self.sequence._history(), logits, allowed)
        self.require_unchanged()
        if self.output.matcher and allowed is not None and not is_allowed(allowed, token):
            raise InputError(f"The sampler chose token {token}, whose logit the constraint had set to -inf.")
        return token, score

    def _roll_back(self, count: int) -> None:
        """A second interrupt in here leaves the versions apart, so that the run refuses to go on."""
        sequence, output = self.sequence, self.output
        sequence._truncate(output.start + count)
        output.roll_back(count, sequence._history())
        opened = output.open_constraint
        if opened is not None and opened.start < len(sequence):
            sequence._open_constraint = opened
        self.stats.new_tokens = count
        self._result = None
        self._version = sequence._version

    def _count_step(self, seconds: float) -> None:
        stats = self.stats
        stats.new_tokens = len(self.output.steps)
        if stats.new_tokens == 1:
            stats.first_token_seconds = seconds
        else:
            stats.decode_seconds += seconds

    def _follows_draft(self, token: int) -> bool:
        drafted = self._draft.popleft() if self._draft else None
        proposed = None if self._forced else self._guess if drafted is None else drafted
        if self._pacer and proposed is not None:
            self._pacer.judged(token == proposed)
            self.stats.accepted += token == drafted
        self._forced = max(self._forced - 1, 0)
        return token == drafted


def compute(runs: Sequence[Run], prefills: Sequence[tuple[CachedSequence, int]] = ()) -> None:
    """Gets logits for runs of one model that have made their plans, while other sequences cache some more tokens."""
    alone, started = runs[0] if len(runs) == 1 and not prefills else None, time.perf_counter()
    is_step = not prefills and max((run.sequence._uncached for run in runs), default=0) == 1
    if alone and not alone._draft:
        blocks = [[alone.sequence.device_logits()]]
    else:
        blocks = read_ahead([run.sequence for run in runs], [list(run._draft) for run in runs], prefills)
    for run in runs if is_step else ():
        if run._pacer:  # in a batch, each run answers for its share of the pass
            share = (len(run._draft) + 1) / sum(len(each._draft) + 1 for each in runs)
            run._pacer.passed(len(run._draft), share * (time.perf_counter() - started))
    for run, rows in zip(runs, blocks, strict=True):
        run._rows = deque(rows)
        run.stats.passes = run.sequence._slot.passes - run._passes_before
        run.stats.drafted += max(len(run._draft) - run._forced, 0)
