"""Beam search, on forks of a sequence. It finds the beams and scores that transformers finds."""

import time
from dataclasses import dataclass, replace

import numpy as np

from genloop import arguments
from genloop.arrays import Logits
from genloop.core.context import Context
from genloop.core.logits import batch_logits, next_logits
from genloop.core.state import SequenceState
from genloop.decoding.options import Options
from genloop.decoding.output import Output
from genloop.decoding.results import Generation, Stats
from genloop.errors import InputError
from genloop.sampling.bitmask import apply_bitmask
from genloop.sampling.sampler import Processor, greedy, log_normalizer, process

MAX_WIDTH = 256


@dataclass(slots=True)
class _Beam:
    output: Output
    total: float  # of the processed log-probabilities
    state: SequenceState  # until a candidate is kept, its parent's

    def score(self, length_penalty: float) -> float:
        return float(self.total / max(len(self.output.steps), 1) ** length_penalty)


def checked_width(name: str, width: int) -> int:
    if arguments.integer(name, width, least=1) > MAX_WIDTH:
        raise InputError(f"{name} must be at most {MAX_WIDTH}, not {width}.")
    return int(width)


def search(
    context: Context,
    state: SequenceState,
    options: Options,
    width: int,
    processors: tuple[Processor, ...],
    length_penalty: float = 1.0,
) -> list[Generation]:
    """Up to `width` continuations, best first. `state` keeps its tokens."""
    started = time.perf_counter()
    root = Output(context, state, options)
    context.reuse_prefix(state)
    stats = Stats(prompt_tokens=state.uncached)
    if root.finish_reason:
        return [root.result(stats, 0.0)]

    passes_before = state.passes
    next_logits(context, state)  # the prompt is computed once, and stays with its sequence
    stats.first_token_seconds = time.perf_counter() - started
    stats.passes = state.passes - passes_before
    first = context.fork(state)
    if not context.reuses_prefixes(state):
        # The beams still take over each other's rows: one search computes each run of tokens only once.
        context.isolate(first)
    candidate_count = max(2, 1 + len(context.eos_ids)) * width  # enough that `width` of them do not end
    running = [_Beam(root, 0.0, first)]
    finished: list[_Beam] = []
    try:
        while running:
            passes_before = running[0].state.passes
            candidates = _candidates(context, running, processors, candidate_count)
            stats.passes += running[0].state.passes - passes_before
            finished += [beam for beam in candidates[:width] if beam.output.finish_reason]
            finished = sorted(finished, key=lambda beam: -beam.score(length_penalty))[:width]
            survivors = [beam for beam in candidates if not beam.output.finish_reason][:width]
            # Stop once the best running beam, if it ended now, would not displace a finished one.
            has_enough = len(finished) == width
            if survivors and has_enough and survivors[0].score(length_penalty) <= finished[-1].score(length_penalty):
                break
            running = _branch(context, running, survivors)
    finally:
        for beam in running:
            context.close(beam.state)
    stats.decode_seconds = time.perf_counter() - started - stats.first_token_seconds
    return [
        beam.output.result(replace(stats, new_tokens=len(beam.output.steps)), beam.score(length_penalty))
        for beam in finished
    ]


def _candidates(context: Context, beams: list[_Beam], processors: tuple[Processor, ...], count: int) -> list[_Beam]:
    """The `count` best one-token extensions of all the beams, best first, from one pass."""
    logprobs = batch_logits(context, [beam.state for beam in beams])  # [beams, vocab]
    extensions = []  # the negated total, the beam's index, and the token
    for index, beam in enumerate(beams):
        logprobs[index] -= log_normalizer(logprobs[index])
        scores = _processed(beam, logprobs[index], processors)
        for token in _best_tokens(scores, count):
            extensions.append((-(beam.total + float(scores[token])), index, token))
    if not extensions:
        greedy(beams[0].state.history(), scores)  # raises: no token is left
    candidates = []
    for negated_total, index, token in sorted(extensions)[:count]:
        parent = beams[index]
        history = np.append(parent.state.history(), token)
        history.flags.writeable = False
        output = parent.output.copy()
        output.push(token, float(logprobs[index, token]), history)
        candidates.append(_Beam(output, -negated_total, parent.state))
    return candidates


def _processed(beam: _Beam, logprobs: Logits, processors: tuple[Processor, ...]) -> Logits:
    """[vocab]. `logprobs` is not written to."""
    history = beam.state.history()
    allowed = beam.output.allowed()
    scores = process(processors, history, logprobs.copy()) if processors else logprobs
    if allowed is not None:
        scores = scores.copy()
        apply_bitmask(scores, allowed)
    if processors and np.isnan(scores).any():
        greedy(history, scores)  # raises, and names the token
    return scores


def _best_tokens(scores: Logits, count: int) -> list[int]:
    """The `count` best tokens that are not banned.

    The row is cut into `count` stripes. Each has a token as good as the least of their maxima, so only the tokens above
    that bound need sorting.
    """
    maxima = scores
    if len(scores) >= count:
        maxima = scores[: len(scores) // count * count].reshape(count, -1).max(axis=1)
    tokens = np.flatnonzero(scores >= max(maxima.min(), np.finfo(np.float32).min))
    best: list[int] = tokens[np.argsort(-scores[tokens], kind="stable")[:count]].tolist()
    return best


def _branch(context: Context, parents: list[_Beam], children: list[_Beam]) -> list[_Beam]:
    """Gives each child a state: a parent's first child takes over its own, and the others fork it."""
    unclaimed = {child.state for child in children}
    for parent in parents:  # childless ones close first, so that a fork can take their memory
        if parent.state not in unclaimed:
            context.close(parent.state)
    for child in children:
        if child.state in unclaimed:
            unclaimed.remove(child.state)
        else:
            child.state = context.fork(child.state)
    for child in children:
        child.state.append(child.output.steps[-1].token)
    return children
