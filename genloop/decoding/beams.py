"""Beam search, on forks of a sequence. It finds the beams and scores that transformers finds."""

import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from genloop import arguments
from genloop.core.logits import read_logits
from genloop.core.state import CachedSequence, Logits
from genloop.decoding.options import Options
from genloop.decoding.output import Output
from genloop.decoding.results import Generation, Stats
from genloop.errors import InputError
from genloop.logprobs import log_normalizer
from genloop.sampling.bitmask import apply_bitmask
from genloop.sampling.sampler import Processor, checked_processors, greedy, process
from genloop.text.stops import Stop

if TYPE_CHECKING:
    from genloop.sampling.constraints import Constraint

MAX_WIDTH = 256


@dataclass(slots=True)
class _Beam:
    output: Output
    total: float  # of the processed log-probabilities
    sequence: CachedSequence  # until a candidate is kept, its parent's

    def score(self, length_penalty: float) -> float:
        return float(self.total / max(len(self.output.steps), 1) ** length_penalty)


@arguments.explains_options
def beam_search(
    seq: CachedSequence,
    width: int = 4,
    max_tokens: int = 64,
    length_penalty: float = 1.0,
    processors: Iterable[Processor] = (),
    stop: Stop | Iterable[Stop] = (),
    constraint: "Constraint | None" = None,
) -> list[Generation]:
    """Up to `width` continuations, best first. `seq` is left as it is.

    A score is the sum of the log-probabilities after the processors, divided by `length ** length_penalty`.
    """
    if not isinstance(seq, CachedSequence):
        raise InputError(f"beam_search takes a Sequence, not {type(seq).__name__}. Make one with model.sequence().")
    if arguments.integer("width", width, least=1) > MAX_WIDTH:
        raise InputError(f"width must be at most {MAX_WIDTH}, not {width}.")
    penalty = arguments.number("length_penalty", length_penalty, "from -20 to 20", lambda value: abs(value) <= 20)
    chain, stats, started = checked_processors(processors), Stats(prompt_tokens=seq._uncached), time.perf_counter()
    root = Output(seq, Options(max_tokens=max_tokens, stop=stop, constraint=constraint))
    if root.finish_reason:
        return [root.result(stats, 0.0)]

    passes_before = seq._slot.passes
    seq.device_logits()  # the prompt is computed once, and stays with its sequence
    stats.first_token_seconds = time.perf_counter() - started
    stats.passes = seq._slot.passes - passes_before
    first = seq.fork()
    if not seq._context.reuses_prefixes(seq._slot):
        # The beams still take over each other's rows: one search computes each run of tokens only once.
        first._slot.family = secrets.randbits(62) + 1
    running = [_Beam(root, 0.0, first)]
    finished: list[_Beam] = []
    try:
        while running:
            slot = running[0].sequence._slot
            passes_before = slot.passes
            candidates = _candidates(running, chain, max(2, 1 + len(seq._context.eos_ids)) * width)
            stats.passes += slot.passes - passes_before
            finished += [beam for beam in candidates[:width] if beam.output.finish_reason]
            finished = sorted(finished, key=lambda beam: -beam.score(penalty))[:width]
            survivors = [beam for beam in candidates if not beam.output.finish_reason][:width]
            # Stop once the best running beam, if it ended now, would not displace a finished one.
            if survivors and len(finished) == width and survivors[0].score(penalty) <= finished[-1].score(penalty):
                break
            running = _branch(running, survivors)
    finally:
        for beam in running:
            beam.sequence.close()
    stats.decode_seconds = time.perf_counter() - started - stats.first_token_seconds
    return [
        beam.output.result(replace(stats, new_tokens=len(beam.output.steps)), beam.score(penalty)) for beam in finished
    ]


def _candidates(beams: list[_Beam], processors: tuple[Processor, ...], count: int) -> list[_Beam]:
    """The best one-token extensions of all the beams, from one pass."""
    sequences = [beam.sequence for beam in beams]
    logits = sequences[0]._context.device.to_host(read_logits(sequences, [1] * len(beams)), copy=False)
    options = []
    for index, (beam, raw) in enumerate(zip(beams, logits, strict=True)):
        raw -= log_normalizer(raw)
        scores = _processed(beam, raw, processors)
        options += [(-(beam.total + float(scores[token])), index, token) for token in _best(scores, count)]
    if not options:
        greedy(sequences[0]._history(), scores)  # raises: no token is left
    chosen = []
    for loss, index, token in sorted(options)[:count]:
        chosen.append(_Beam(beams[index].output.copy(), -loss, sequences[index]))
        history = np.append(sequences[index]._history(), token)
        history.flags.writeable = False
        chosen[-1].output.push(token, float(logits[index, token]), history)
    return chosen


def _processed(beam: _Beam, logprobs: Logits, processors: tuple[Processor, ...]) -> Logits:
    history, allowed = beam.sequence._history(), beam.output.allowed()
    scores = process(processors, history, logprobs.copy()) if processors else logprobs
    if allowed is not None:
        apply_bitmask(scores := scores.copy(), allowed)
    if processors and np.isnan(scores).any():
        greedy(history, scores)  # raises, and names the token
    return scores


def _best(scores: Logits, count: int) -> list[int]:
    """Holds the `count` best tokens that are not banned. The maxima of some stripes bound them without a full sort."""
    stripes = scores[: len(scores) // count * count].reshape(count, -1).max(axis=1) if len(scores) >= count else scores
    tokens = np.flatnonzero(scores >= max(stripes.min(), np.finfo(np.float32).min))
    best: list[int] = tokens[np.argsort(-scores[tokens], kind="stable")[:count]].tolist()
    return best


def _branch(parents: list[_Beam], children: list[_Beam]) -> list[_Beam]:
    """Gives each child a sequence. Losers close first, so that a fork takes over a row which has most of its prefix."""
    fertile = {child.sequence for child in children}
    for parent in parents:
        if parent.sequence not in fertile:
            parent.sequence.close()
    for child in children:
        if child.sequence in fertile:
            fertile.remove(child.sequence)
        else:
            child.sequence = child.sequence.fork()
    for child in children:
        child.sequence.append(child.output.steps[-1].token)
    return children
