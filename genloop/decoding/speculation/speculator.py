"""One generation's side of its drafter. Each pass goes through `request`, `take`, `begin`, `follow` and `observe`."""

import copy
import time
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.arrays import Tokens
from genloop.core.context import Context
from genloop.core.state import SequenceState
from genloop.decoding.drafts import DraftRequest, Verdict
from genloop.decoding.options import Options
from genloop.decoding.output import Output
from genloop.decoding.results import Stats
from genloop.decoding.speculation.acceptance import ask_rule, name_of, rejection, sampler_for
from genloop.decoding.speculation.pacer import LONGEST, Pacer
from genloop.decoding.speculation.proposals import NOTHING, Proposal, checked_proposal
from genloop.errors import InputError
from genloop.runtime.device import Rows
from genloop.sampling.bitmask import apply_bitmask, is_allowed
from genloop.sampling.sampler import Chooser, next_draw


class Speculator:
    def __init__(self, context: Context, state: SequenceState, options: Options, output: Output) -> None:
        self._context = context
        self._state = state
        self._output = output
        accept = options.accept
        self._rule = accept if callable(accept) else None
        self._sampler = None if accept == "match" else sampler_for(accept, options.sampler)
        self.shapes_tokens = self._drafts_shape_repeatable_tokens()
        # No clock or memory may have a say in a draft that can change such tokens, even by rounding.
        must_repeat = self.shapes_tokens or context.chunking_can_change_tokens(state)

        drafter: Any = options.drafter
        if must_repeat and (without_memory := _method(drafter, "without_memory")):
            drafter = without_memory()
        self._drafter = drafter
        self._propose = _method(drafter, "propose") or drafter
        self._observe = _method(drafter, "observe")
        layers = arguments.items("layers", getattr(drafter, "layers", ()), "integers") if self._observe else []
        self._layers = {layer: context.io.layer_output(layer) for layer in layers}
        self.outputs = tuple(dict.fromkeys(self._layers.values()))  # which each pass is to give
        self.needs_prompt = bool(self.outputs)  # whether the drafter has yet to see the prompt's hidden states
        self.keeps_rows = self.shapes_tokens or self._observe is not None  # whether they outlive a token's choice

        if start_run := _method(drafter, "start_run"):
            start_run(context, state)
        self.batch_key: Hashable | None = drafter.batch_key if _drafts_in_batches(drafter) else None

        self._fixed_limit = options.draft_tokens
        if self._fixed_limit is None and not context.device.appends_chunks:  # each node would cost a whole step
            self._fixed_limit = 0
        self.max_nodes = LONGEST if self._fixed_limit is None else self._fixed_limit
        self._pacer = None
        if self._fixed_limit is None:
            self._pacer = Pacer(None if must_repeat else context.pass_cost, stops_early=self.batch_key is not None)
        self._unjudged_pacer: Pacer | None = None  # as it was before a draft of which no token has been judged yet
        self._seed: float | None = None  # of a built-in drafter's random numbers
        self._judged = 0  # tokens so far. A rewind does not lower it, so that a retry gets other drafts

        self._seconds = 0.0  # in `observe` since the last draft
        self._room = 0  # how deep the next draft may be
        self._proposal = NOTHING
        self._guesses: Sequence[int] = ()  # its nodes that the grammar allows
        self._numbers: dict[int, int] = {}  # for each of its nodes that the pass checks, the index in `draft`
        self.draft = NOTHING  # what the pass checks
        self._rows: Sequence[Rows] = ()  # [1 + draft, vocab]
        self._hidden: dict[str, NDArray[Any]] = {}
        # The nodes of the proposal that the sequence has come to. There are several if siblings have the same token.
        self._reached = [-1]
        self._depth = 0
        self._ruling: tuple[list[int], int] | None = None  # the answer of a user's rule
        self._token: int | None = None  # the one that left the draft

    def _drafts_shape_repeatable_tokens(self) -> bool:
        """Whether the tokens depend on the drafts, by the acceptance rule, and are seeded or greedy."""
        sampler = self._sampler
        if sampler is None:
            return False
        return sampler.seed is not None if sampler.temperature else self._rule is not None

    def draw_seed(self) -> None:
        """Comes before the first pass. Drafting then takes none of the sampler's numbers, so it can be done again."""
        if self._sampler and self.shapes_tokens and self.batch_key is not None:
            self._seed = next_draw(self._sampler)

    def copy(self) -> Self:
        """To go on with if the next step fails. Of its members, only the pacer is ever changed in place."""
        twin: Self = copy.copy(self)
        twin._pacer = copy.copy(self._pacer)
        return twin

    # Before a pass.

    def request(self, forced: list[int], room: int) -> DraftRequest | None:
        """What to ask the drafter for, to follow the grammar's forced tokens. `room` is how many tokens may."""
        self._proposal = self.draft = NOTHING
        self._guesses = ()
        if self.shapes_tokens:  # a draft whose pass failed must leave no trace
            self._unjudged_pacer = self._unjudged_pacer or self._pacer
            self._pacer = copy.copy(self._unjudged_pacer)
        if room <= 0 or self.needs_prompt:
            return None
        self._room = room
        # A tree may have more nodes than there are tokens to come, since only its depth has to fit. But a drafter with
        # a sequence of its own must not be led past the context's end.
        fitting = self._context.max_length - self._state.length - len(forced) - 1 if self.batch_key is None else room
        limit = min(self._pacer.limit() if self._pacer else self.max_nodes, fitting)
        if not limit:
            return None
        history = self._state.history()
        if forced:
            history = np.concatenate([history, forced])
            history.flags.writeable = False
        sampler = self._sampler if self._sampler and self._sampler.temperature else None
        wants_more = self._pacer.wants_more if self._pacer else _always
        seed = None if self._seed is None else f"{self._seed}/{self._judged}"
        return DraftRequest(self._drafter, history, limit, sampler, wants_more, seed)

    def propose(self, request: DraftRequest) -> Any:
        return self._propose(request.tokens, request.limit)

    def take(self, request: DraftRequest, answer: Any, seconds: float, forced: list[int], stats: Stats) -> None:
        """Checks the drafter's answer, and makes `draft` of the part that the grammar allows and that pays."""
        started = time.perf_counter()
        stats.draft_seconds += seconds
        proposal = self._checked(answer, request.limit).to_depth(self._room)
        count = len(proposal.tokens)
        matcher = self._output.matcher
        guesses = proposal.allowed_nodes(matcher, forced) if matcher and count else range(count)
        pacer = self._pacer
        chances = pacer.chances(proposal.parents, proposal.confidence_or_guess()) if pacer and count else []

        # To drop a token for what it is would change the distribution that it was drawn from. Rejection still judges
        # the first token that is cut, by the row before it. A user's rule sees only `draft`, so that keeps such tokens.
        is_drawn = proposal.probs is not None and self._sampler is not None
        is_whole = is_drawn and self._rule is not None
        nodes: Sequence[int]
        if is_whole:
            nodes = [node for node, parent in enumerate(proposal.parents) if parent < 0 or parent in guesses]
        elif not pacer or not count:
            nodes = guesses
        elif is_drawn:
            nodes = pacer.paying_start(guesses, chances)
        else:
            nodes = pacer.best_nodes(guesses, chances)
        self._proposal = proposal
        self._guesses = guesses
        self._numbers = {node: number for number, node in enumerate(nodes)}
        self.draft = proposal.part(nodes) if nodes else NOTHING
        if pacer:
            seconds += self._seconds + time.perf_counter() - started
            is_confident = proposal.confidence is not None and not is_whole
            pacer.record_draft(count, [chances[node] for node in nodes], seconds, is_confident=is_confident)

    def _checked(self, answer: Any, limit: int) -> Proposal:
        try:
            proposal = checked_proposal(answer, limit, self._context.vocab_size)
            if self._sampler and not self._rule and not proposal.is_chain:
                raise InputError('It is a tree, and accept="rejection" takes chains. Use "match", or your own rule.')
        except InputError as error:
            raise InputError(f"The drafter's proposal, from {name_of(self._drafter)}, is wrong. {error}") from error
        return proposal

    # After a pass.

    def begin(self, rows: Sequence[Rows], hidden: dict[str, NDArray[Any]], sequences: int, stats: Stats) -> None:
        """`rows` and `hidden` start after the forced tokens. The pass had that many `sequences`."""
        self._rows = rows
        self._hidden = hidden
        self._reached = [-1]
        self._depth = 0
        self._ruling = None
        self._token = None
        if self._pacer:
            self._pacer.record_pass(sequences)
        depths: list[int] = []
        for parent in self.draft.parents:
            depths.append(depths[parent] + 1 if parent >= 0 else 0)
            if depths[-1] == len(stats.drafted_by_depth):
                stats.accepted_by_depth[depths[-1] :] = [0]
                stats.drafted_by_depth.append(0)
            stats.drafted_by_depth[depths[-1]] += 1
        stats.drafted += len(depths)

    def chooser(self) -> Chooser | None:
        """What chooses the next token in the sampler's place, if anything does."""
        if self._sampler is None:
            return None
        if self._rule:
            return self._choose_by_rule if self.draft.tokens else None
        proposal = self._proposal
        if proposal.probs is None or self._depth == len(proposal.tokens):
            return None  # for a token that was not drawn, matching is rejection sampling
        return rejection(self._sampler, proposal.tokens[self._depth], proposal.probs[self._depth])

    def _choose_by_rule(self, tokens: Tokens, logits: Rows) -> int:
        assert self._rule
        assert self._sampler
        if self._ruling is None:
            self._ruling = ask_rule(self._rule, self.draft, self._probs_after, self._sampler, self._context.vocab_size)
        nodes, token = self._ruling
        if self._depth < len(nodes):
            token = self.draft.tokens[nodes[self._depth]]
        allowed = self._output.allowed()
        if allowed is not None and not is_allowed(allowed, token):
            raise InputError(
                f"The acceptance rule {name_of(self._rule)} chose token {token}, which the constraint or min_tokens "
                "forbids there. Choose among the tokens to which probs gives mass."
            )
        return token

    def _probs_after(self, node: int) -> NDArray[np.float32]:
        """[vocab]. After a token that the grammar forbids, nothing has any mass."""
        assert self._sampler
        if self._ruling is not None or self._depth:
            raise InputError("probs serves only during the call of the acceptance rule that was given it.")
        path = [self.draft.tokens[each] for each in self.draft.path_to(node)]
        logits = self._context.device.to_host(self._rows[1 + node], copy=True)
        allowed = self._output.allowed_after(path)
        if allowed is not None:
            if not allowed.any():
                return np.zeros_like(logits)
            apply_bitmask(logits, allowed)
        history = np.concatenate([self._state.history(), np.array(path, np.int64)])
        history.flags.writeable = False
        return self._sampler.probs(history, logits)

    def follow(self, token: int, stats: Stats) -> int | None:
        """The node of `draft` that this token is, or None if it leaves the draft."""
        self._unjudged_pacer = None
        self._judged += 1
        proposal = self._proposal
        if not proposal.tokens:
            self._token = token
            return None
        children = [node for node in self._guesses if proposal.parents[node] in self._reached]
        if self._ruling is None:
            right = [node for node in children if proposal.tokens[node] == token]
        else:
            ruled = self._ruling[0][self._depth : self._depth + 1]
            right = [node for node in children if self._numbers.get(node) in ruled]
        if self._pacer and children:
            confidence = proposal.confidence_or_guess()
            self._pacer.record_guess(sum(confidence[node] for node in children), is_right=bool(right))
        reached = [node for node in right if node in self._numbers]
        if not reached:
            self._token = token
            return None
        stats.accepted += 1
        stats.accepted_by_depth[self._depth] += 1
        self._reached = reached
        self._depth += 1
        return self._numbers[reached[0]]

    def observe(self, stats: Stats) -> None:
        """Tells the drafter what became of its draft, and lets go of the pass's arrays."""
        rows = self._rows
        self._rows = ()
        if self._observe is None:
            return
        started = time.perf_counter()
        device = self._context.device
        logits = device.to_host(rows[0], copy=True)[None] if len(rows) == 1 else device.to_host(rows, copy=False).view()
        logits.flags.writeable = False
        hidden = {layer: np.array(self._hidden[name]) for layer, name in self._layers.items()}
        self._hidden = {}
        accepted = self.draft.path_to(self._numbers[self._reached[0]]) if self._depth else []
        self._observe(Verdict(self.draft.as_draft(), accepted, self._token, logits, hidden))
        seconds = time.perf_counter() - started
        stats.draft_seconds += seconds
        self._seconds = 0.0 if self.needs_prompt else seconds
        self.needs_prompt = False


def start_drafter(options: Options) -> None:
    if start := _method(options.drafter, "start"):
        start(options.sampler)


def _method(drafter: object, name: str) -> Any:
    method = getattr(drafter, name, None)
    return method if callable(method) else None


def _drafts_in_batches(drafter: object) -> bool:
    """Whether it is a `BatchDrafter` whose `propose` nobody has replaced."""
    for members in (getattr(drafter, "__dict__", {}), *map(vars, type(drafter).__mro__)):
        if "propose" in members:
            return "propose_batch" in members
    return False


def _always(confidence: Sequence[float], step_seconds: float) -> bool:
    return True
