"""`--drafter`: times drafters against plain decoding on the user's questions, in one process.

Each prompt is read once, and every generation runs on a fork of it. The first pass, in which a drafter reads the prompt
too, is timed apart. Each round has drafters of its own, so that none meets a prompt twice.
"""

import argparse
import dataclasses
import itertools
import pkgutil
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import genloop
from genloop import arguments
from genloop.bench.drafting_report import PLAIN, summary
from genloop.bench.questions import Question, read_questions
from genloop.bench.suite import TEXT
from genloop.cli.generating import BUILT_IN_DRAFTERS
from genloop.decoding.options import Options
from genloop.decoding.run import Run, Stream
from genloop.errors import InputError
from genloop.progress import track
from genloop.sequence import context_of, state_of

_MAX_TOKENS = 128
_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_TREE_NODES = 16
_PASS_SAMPLES = 7
_WARM_UP_TOKENS = 48

Makers = dict[str | None, Callable[[], Any]]  # by the name of a drafter, what makes a new one


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to decode."""

    name: str
    drafter: str | None = None  # as --drafter names it
    accept: Any = "match"
    temperature: float = 0.0
    draft_tokens: int | None = None


def is_asked_for(args: argparse.Namespace) -> bool:
    """Any flag of this benchmark asks for it, so that none is silently ignored."""
    flags = ("drafter", "questions", "per_task", "accept", "temperature", "draft_tokens", "max_tokens")
    return any(getattr(args, flag) is not None for flag in flags)


class Benchmark:
    """Its flags and files are checked when it is made, before any model is loaded."""

    def __init__(self, args: argparse.Namespace, more_variants: Iterable[Variant] = ()) -> None:
        if not args.drafter or args.questions is None:
            raise InputError(
                "--drafter and --questions go together, and the other flags for timing drafters need them. "
                "Pass both, as in --drafter suffix --questions FILE."
            )
        if args.explain or args.strategies or args.batches or args.profile:
            raise InputError(
                "--drafter is a benchmark of its own. Leave out --explain, --strategies, --batches, --profile."
            )
        per_task = None if args.per_task is None else arguments.integer("--per-task", args.per_task, least=1)
        max_tokens = _MAX_TOKENS if args.max_tokens is None else args.max_tokens
        self._max_tokens = arguments.integer("--max-tokens", max_tokens, least=2)
        self._rounds = args.rounds
        self._draft_tokens = args.draft_tokens
        self._questions = read_questions(args.questions, per_task)
        self._plain = Variant(PLAIN, temperature=args.temperature or 0.0)
        self._variants = [*_variants_of(args), *more_variants]
        names = dict.fromkeys(variant.drafter for variant in self._variants if variant.drafter)
        self._factories = {name: _imported(name) if _is_import(name) else None for name in names}
        for variant in self._variants:
            Options(**self._options(variant, genloop.PromptLookup(), seed=0))

    def run(self, model: genloop.Model, load_options: dict[str, Any]) -> dict[str, Any]:
        """What --json writes, but for the setup."""
        makers: Makers = {name: self._maker(name, model, load_options) for name in self._factories}
        makers[None] = lambda: None
        prompts = [self._prompt(model, question) for question in self._questions]
        self._warm_up(model, makers)
        asked = [each._asdict() | {"ids": prompt.tokens} for each, prompt in zip(self._questions, prompts, strict=True)]
        is_invariant = context_of(prompts[0]).is_invariant(state_of(prompts[0]))
        runs = self._interleaved(prompts, makers)
        return {
            "format": 1,
            "settings": {
                "questions": len(prompts),
                "rounds": self._rounds,
                "max_tokens": self._max_tokens,
                "temperature": self._plain.temperature,
                "draft_tokens": self._draft_tokens,
            },
            "drafters": [summary(each.name, runs, must_match=self._must_match(each)) for each in self._variants],
            "pass_cost": pass_cost(model),
            "is_invariant": is_invariant,
            "questions": asked,
            "runs": runs,
        }

    def _must_match(self, variant: Variant) -> bool:
        return bool(variant.accept == "match" and variant.temperature == self._plain.temperature)

    def _maker(self, name: str, model: genloop.Model, load_options: dict[str, Any]) -> Callable[[], Any]:
        factory: Callable[..., Any] | None = self._factories.get(name) or BUILT_IN_DRAFTERS.get(name)
        if factory is None:
            shared = {key: load_options[key] for key in ("precision", "threads", "kernels", "prefix_reuse")}
            small = genloop.load(name, device=model.device, **shared)
            return lambda: genloop.DraftModel(small)
        if factory in BUILT_IN_DRAFTERS.values():  # these take no model
            return factory

        def make() -> Any:
            drafter = factory(model)
            if drafter is None:
                raise InputError(f"{name}(model) returned None. It must return a drafter.")
            return drafter

        return make

    def _prompt(self, model: genloop.Model, question: Question) -> genloop.Sequence:
        return model.sequence(model.prepare(question.text) if model.has_chat_template else question.text)

    def _options(self, variant: Variant, drafter: Any, seed: int) -> dict[str, Any]:
        options: dict[str, Any] = {"max_tokens": self._max_tokens}
        if variant.temperature or variant.accept != "match":
            options["sampler"] = genloop.Sampler(variant.temperature, seed=seed)
        if drafter is not None:
            options |= {"drafter": drafter, "accept": variant.accept, "draft_tokens": variant.draft_tokens}
        return options

    def _warm_up(self, model: genloop.Model, makers: Makers) -> None:
        """Pages the weights in and lets genloop measure its passes, on another text and with other drafters."""
        count = min(_WARM_UP_TOKENS, self._max_tokens)
        with model.sequence(model.encode(TEXT)[:32]) as prompt:
            prompt.logits()
            for variant in [self._plain, *self._variants]:
                options = self._options(variant, makers[variant.drafter](), seed=0)
                _timed(prompt, options | {"max_tokens": count, "min_tokens": count})

    def _interleaved(self, prompts: list[genloop.Sequence], makers: Makers) -> list[dict[str, Any]]:
        variants = [self._plain, *self._variants]
        rounds = range(self._rounds)
        drafters = {(variant.name, round_): makers[variant.drafter]() for variant in variants for round_ in rounds}
        runs = []
        for index in track(range(len(prompts)), "questions"):
            with prompts[index] as prompt:
                prompt.logits()
                for round_ in rounds:
                    turn = index * len(rounds) + round_
                    first = turn % len(variants)  # no variant always follows the prefill
                    for variant in variants[first:] + variants[:first]:
                        options = self._options(variant, drafters[variant.name, round_], seed=turn)
                        place = {"drafter": variant.name, "task": self._questions[index].task, "question": index}
                        runs.append(place | {"round": round_} | _timed(prompt, options))
        return runs


def _variants_of(args: argparse.Namespace) -> Iterator[Variant]:
    """Each --drafter with each --accept."""
    rules = {name: _imported(name) if _is_import(name) else name for name in args.accept or ["match"]}
    for drafter in dict.fromkeys(args.drafter):
        for rule_name, rule in rules.items():
            name = drafter if rule == "match" else f"{drafter}, {rule_name}"
            yield Variant(name, drafter, rule, args.temperature or 0.0, args.draft_tokens)


def _is_import(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:[\w.]+", name)) and not Path(name).exists()


def _imported(name: str) -> Callable[..., Any]:
    if str(Path.cwd()) not in sys.path:  # `python -m` puts it there, and the `genloop` command does not
        sys.path.insert(0, str(Path.cwd()))
    try:
        found: Callable[..., Any] = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{name} cannot be imported: {error}. For make in mine.py here, write mine:make.") from error
    if not callable(found):
        raise InputError(f"{name} must be a function or a class, not {arguments.abridged(found)}.")
    return found


def _timed(prompt: genloop.Sequence, options: dict[str, Any]) -> dict[str, Any]:
    """One generation. `tokens`, `passes` and `seconds` are of what follows its first pass."""
    with prompt.fork() as sequence:
        last = sequence.tokens[-1]
        sequence.rewind(1)  # so that every variant's first token takes one pass
        sequence.append(last)
        started = time.perf_counter()
        run = Run(context_of(sequence), state_of(sequence), Options(**options))
        stream = Stream(run)
        for _ in stream:
            if not run.has_logits:  # the next token needs another pass
                break
        first_seconds = time.perf_counter() - started
        first = dataclasses.replace(run.stats)
        result = stream.finish()
        seconds = time.perf_counter() - started
    return {
        "ids": list(result.tokens),
        "tokens": result.stats.new_tokens - first.new_tokens,
        "passes": result.stats.passes - first.passes,
        "seconds": seconds - first_seconds,
        "draft_seconds": result.stats.draft_seconds - first.draft_seconds,
        "first_pass_seconds": first_seconds,
        "drafted_by_depth": list(result.stats.drafted_by_depth),
        "accepted_by_depth": list(result.stats.accepted_by_depth),
    }


def pass_cost(model: genloop.Model) -> dict[str, Any]:
    """Median milliseconds of a pass after 256 tokens, for chains by their rows and for a binary tree."""
    room = model.context_length // 2
    shapes = {str(rows): list(range(-1, rows - 1)) for rows in _ROWS if rows <= room}
    if room >= _TREE_NODES:
        shapes["tree"] = [node // 2 - 1 for node in range(_TREE_NODES)]
    ids = itertools.cycle(model.encode(TEXT))
    samples: dict[str, list[float]] = {name: [] for name in shapes}
    with model.sequence(list(itertools.islice(ids, min(256, room)))) as sequence:
        sequence.logits()
        for _ in range(_PASS_SAMPLES):
            for name, parents in shapes.items():
                first = len(samples[name]) * len(shapes) + len(parents)  # other tokens each time, so none is cached
                tokens = [(first + node) % model.vocab_size for node in range(len(parents))]
                started = time.perf_counter()
                sequence.tree_logits(tokens, parents)
                samples[name].append(time.perf_counter() - started)
    medians = {name: 1e3 * statistics.median(times) for name, times in samples.items()}
    return {"tree_of_16_ms": medians.pop("tree", None), "ms_by_rows": medians}
