"""A model's calls on several prompts or sequences at once. An error names the one that is wrong."""

import numbers
import reprlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from genloop import arguments
from genloop.arrays import Logits
from genloop.core.content import checked_content
from genloop.core.context import Context
from genloop.core.logits import batch_logits
from genloop.decoding.options import Options
from genloop.decoding.results import Generation
from genloop.decoding.run import Run
from genloop.decoding.scheduler import Job, Scheduler, default_cache_bytes
from genloop.decoding.scoring import Continuation, Question, Score, score_questions
from genloop.errors import InputError
from genloop.sampling.stateful import StatefulSampler
from genloop.sequence import Sequence, context_of, state_of

NewSequence = Callable[[Any], Sequence]  # for a prompt that is not one yet


def generate(
    context: Context, new_sequence: NewSequence, prompts: Any, max_batch: int, sampler: Any, options: Mapping[str, Any]
) -> list[Generation]:
    max_batch = arguments.integer("max_batch", max_batch, least=1)
    members = _listed_prompts(prompts)
    shared_sampler, own_samplers = _split_samplers(sampler, len(members))
    checked = Options(sampler=shared_sampler, **options)
    scheduler = Scheduler(context)
    jobs = []
    for index, prompt in enumerate(members):
        try:
            job, sequence = new_job(context, new_sequence, prompt, checked.for_prompt(index, own_samplers[index]))
            scheduler.add(job, sequence)
        except InputError as error:
            raise type(error)(f"Prompt {index}: {error}") from None
        jobs.append(job)
    cache_bytes = default_cache_bytes(context)
    while len(scheduler):
        scheduler.step(max_batch, cache_bytes)
    return _results(jobs)


def new_job(context: Context, new_sequence: NewSequence, prompt: Any, options: Options) -> tuple[Job, Sequence]:
    """A job that continues a sequence, or one for a prompt with a new sequence of its own."""
    sequence = prompt if isinstance(prompt, Sequence) else new_sequence(prompt)
    if context_of(sequence) is not context:
        raise InputError("This sequence belongs to another model. Submit its tokens instead.")
    run = Run(context, state_of(sequence), options.for_request())
    return Job(run, owns_state=sequence is not prompt), sequence


def _listed_prompts(prompts: Any) -> list[Any]:
    members = arguments.items("prompts", prompts, "prompts")
    if any(isinstance(member, numbers.Integral) for member in members):
        ids = [int(member) if isinstance(member, numbers.Integral) else member for member in members]
        raise InputError(
            f"prompts must be a list of prompts, and holds token ids. For one prompt, pass {reprlib.repr([ids])}; "
            f"for prompts of one token each, {reprlib.repr([[each] for each in ids])}."
        )
    return members


def _split_samplers(sampler: Any, count: int) -> tuple[Any, list[Any]]:
    """The sampler that all the prompts share, and each prompt's own. One or the other is None."""
    if callable(sampler) or isinstance(sampler, str | StatefulSampler) or not isinstance(sampler, Iterable):
        return sampler, [None] * count
    own = arguments.items("sampler", sampler, "samplers")
    if len(own) != count:
        raise InputError(f"There are {count} prompts and {len(own)} samplers. Pass one for each, or one for all.")
    return None, own


def _results(jobs: list[Job]) -> list[Generation]:
    """If a job failed, its error is raised, with the others' Generations as `.results`."""
    results = [job.outcome if isinstance(job.outcome, Generation) else None for job in jobs]
    for index, job in enumerate(jobs):
        if isinstance(job.outcome, Exception):
            job.outcome.add_note(f"This is prompt {index}. What the others generated is in this error's .results.")
            vars(job.outcome)["results"] = results
            raise job.outcome
    return [result for result in results if result is not None]


def logits(context: Context, sequences: Iterable[Sequence], last: int | None) -> Logits:
    count = 1 if last is None else arguments.integer("last", last, least=1)
    states = []
    for index, member in enumerate(arguments.items("sequences", sequences, "Sequence objects")):
        if not isinstance(member, Sequence):
            raise InputError(f"Item {index} is a {type(member).__name__}. Make it a Sequence with model.sequence().")
        if context_of(member) is not context:
            raise InputError(f"Sequence {index} belongs to another model. Use model.sequence(seq.tokens).")
        context.require_tokens(state_of(member))
        if count > len(member):
            raise InputError(f"last is {last}, and sequence {index} has only {len(member)} tokens.")
        states.append(state_of(member))
    shape = (context.vocab_size,) if last is None else (count, context.vocab_size)
    if not states:
        return np.empty((0, *shape), np.float32)
    row_of = {state: row for row, state in enumerate(dict.fromkeys(states))}  # one may be listed twice
    rows = batch_logits(context, list(row_of), count).reshape(len(row_of), *shape)
    return rows if len(row_of) == len(states) else rows[[row_of[state] for state in states]]


def score(context: Context, new_sequence: NewSequence, pairs: Any) -> list[Score]:
    listed = arguments.items("pairs", pairs, "(context, continuation) pairs")
    continuations: dict[int, Continuation] = {}
    score_questions(context, _questions(context, new_sequence, listed, continuations))
    return [continuations[index].result() for index in range(len(listed))]


def _questions(
    context: Context, new_sequence: NewSequence, pairs: list[Any], continuations: dict[int, Continuation]
) -> Iterator[Question]:
    """One for each distinct context, made when it is asked for. Fills `continuations`, by the pairs' indices."""
    groups: dict[Hashable, list[int]] = {}
    for index, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"Item {index} must be a (context, continuation) pair, not {reprlib.repr(pair)}.")
        groups.setdefault(_context_key(pair[0]), []).append(index)
    for indices in groups.values():
        index = indices[0]
        prompt = pairs[index][0]
        try:
            sequence = prompt if isinstance(prompt, Sequence) else new_sequence(prompt)
            if context_of(sequence) is not context:
                raise InputError("Its context belongs to another model. Pass its tokens instead.")
            state = state_of(sequence)
            context.require_tokens(state)
            for index in indices:
                content = checked_content(context, state, pairs[index][1])
                state.require_room(len(content.ids))
                continuations[index] = Continuation(content)
        except InputError as error:
            raise type(error)(f"Pair {index}: {error}") from None
        yield state, [continuations[index] for index in indices], sequence is not prompt


def _context_key(prompt: Any) -> Hashable:
    """Texts and ids are compared by value, and all else by identity."""
    if isinstance(prompt, np.ndarray) and prompt.ndim == 1 and prompt.dtype.kind in "iu":
        return tuple(prompt.tolist())
    if isinstance(prompt, list | tuple) and all(type(member) is int for member in prompt):
        return tuple(prompt)
    return prompt if isinstance(prompt, str) else id(prompt)
