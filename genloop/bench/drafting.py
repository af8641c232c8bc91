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
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import genloop
from genloop import arguments
from genloop.bench.questions import Question, read_questions
from genloop.bench.report import table
from genloop.bench.suite import TEXT
from genloop.cli.generating import BUILT_IN_DRAFTERS
from genloop.decoding.options import Options
from genloop.decoding.run import Run, Stream
from genloop.errors import GenloopError, InputError
from genloop.progress import track
from genloop.sequence import context_of, state_of

PLAIN = "plain"
_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 32)
_TREE_NODES = 16
_PASS_SAMPLES = 7
_DEPTHS_SHOWN = 6
_WARM_UP_TOKENS = 48


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to decode."""

    name: str
    make_drafter: Callable[[], Any]
    accept: Any = "match"


class Benchmark:
    """Its flags and files are checked when it is made, before any model is loaded."""

    def __init__(self, args: argparse.Namespace) -> None:
        if not args.drafter or args.questions is None:
            raise InputError(
                "--drafter and --questions go together. Pass both, as in --drafter suffix --questions FILE."
            )
        if args.explain or args.strategies or args.batches or args.profile:
            raise InputError(
                "--drafter is a benchmark of its own. Leave out --explain, --strategies, --batches, --profile."
            )
        per_task = None if args.per_task is None else arguments.integer("--per-task", args.per_task, least=1)
        self._args = args
        self._max_tokens = arguments.integer("--max-tokens", args.max_tokens, least=2)
        self._questions = read_questions(args.questions, per_task)
        self._factories = {name: _imported(name) for name in args.drafter if _is_import(name)}
        self._rules = {name: _imported(name) if _is_import(name) else name for name in args.accept or ["match"]}
        for rule in self._rules.values():
            Options(**self._options(Variant("", genloop.PromptLookup, rule), genloop.PromptLookup(), seed=0))

    def run(self, model: genloop.Model, load_options: dict[str, Any]) -> dict[str, Any]:
        """What --json writes, but for the setup."""
        variants = [Variant(PLAIN, lambda: None)]
        for name in dict.fromkeys(self._args.drafter):
            make = self._maker(name, model, load_options)
            for rule_name, rule in self._rules.items():
                variants.append(Variant(name if rule == "match" else f"{name}, {rule_name}", make, rule))
        prompts = [self._prompt(model, question) for question in self._questions]
        self._warm_up(model, variants)
        asked = [each._asdict() | {"ids": prompt.tokens} for each, prompt in zip(self._questions, prompts, strict=True)]
        is_invariant = context_of(prompts[0]).is_invariant(state_of(prompts[0]))
        runs = self._interleaved(prompts, variants)
        return {
            "format": 1,
            "settings": {
                "questions": len(prompts),
                "rounds": self._args.rounds,
                "max_tokens": self._max_tokens,
                "temperature": self._args.temperature,
                "draft_tokens": self._args.draft_tokens,
            },
            "drafters": [_summary(variant, runs) for variant in variants[1:]],
            "pass_cost": pass_cost(model),
            "is_invariant": is_invariant,
            "questions": asked,
            "runs": runs,
        }

    def _maker(self, name: str, model: genloop.Model, load_options: dict[str, Any]) -> Callable[[], Any]:
        factory = self._factories.get(name) or BUILT_IN_DRAFTERS.get(name)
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
        if self._args.temperature or variant.accept != "match":
            options["sampler"] = genloop.Sampler(self._args.temperature, seed=seed)
        if drafter is not None:
            options |= {"drafter": drafter, "accept": variant.accept, "draft_tokens": self._args.draft_tokens}
        return options

    def _warm_up(self, model: genloop.Model, variants: list[Variant]) -> None:
        """Pages the weights in and lets genloop measure its passes, on another text and with other drafters."""
        with model.sequence(model.encode(TEXT)[:32]) as prompt:
            prompt.logits()
            for variant in variants:
                options = self._options(variant, variant.make_drafter(), seed=0)
                _timed(prompt, options | {"max_tokens": _WARM_UP_TOKENS, "min_tokens": _WARM_UP_TOKENS})

    def _interleaved(self, prompts: list[genloop.Sequence], variants: list[Variant]) -> list[dict[str, Any]]:
        rounds = range(self._args.rounds)
        drafters = {(variant.name, round_): variant.make_drafter() for variant in variants for round_ in rounds}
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


def _summary(variant: Variant, runs: list[dict[str, Any]]) -> dict[str, Any]:
    pairs = list(
        zip(
            [run for run in runs if run["drafter"] == variant.name],
            [run for run in runs if run["drafter"] == PLAIN],
            strict=True,
        )
    )
    tasks = dict.fromkeys(run["task"] for run in runs)
    differing = sorted({run["question"] for run, plain in pairs if run["ids"] != plain["ids"]})
    return {
        "name": variant.name,
        "tasks": {task: _totals([pair for pair in pairs if pair[0]["task"] == task]) for task in tasks},
        "all": _totals(pairs),
        "matches_plain": not differing if variant.accept == "match" else None,
        "differing_questions": differing if variant.accept == "match" else None,
    }


def _totals(pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> dict[str, Any]:
    """Rates are of sums, so a long answer counts for more. One is None where no answer outlasted its first pass."""
    runs, plain = zip(*pairs, strict=True)
    tokens, passes, seconds, drafting = (_sum(runs, key) for key in ("tokens", "passes", "seconds", "draft_seconds"))
    rate = ratio(tokens, seconds)
    plain_rate = ratio(_sum(plain, "tokens"), _sum(plain, "seconds"))
    drafted, accepted = (
        [sum(counts) for counts in itertools.zip_longest(*(run[key] for run in runs), fillvalue=0)]
        for key in ("drafted_by_depth", "accepted_by_depth")
    )
    return {
        "speed_up": ratio(rate, plain_rate),
        "speed_up_with_first_pass": ratio(_whole_rate(runs), _whole_rate(plain)),
        "tokens_per_second": rate,
        "plain_tokens_per_second": plain_rate,
        "tokens_per_pass": ratio(tokens, passes),
        "draft_seconds": drafting,
        "verify_seconds": seconds - drafting,
        "drafted_by_depth": drafted,
        "accepted_by_depth": accepted + [0] * (len(drafted) - len(accepted)),
    }


def _sum(runs: Sequence[dict[str, Any]], key: str) -> float:
    return float(sum(run[key] for run in runs))


def _whole_rate(runs: Sequence[dict[str, Any]]) -> float | None:
    return ratio(sum(len(run["ids"]) for run in runs), _sum(runs, "seconds") + _sum(runs, "first_pass_seconds"))


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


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


def render(results: dict[str, Any]) -> str:
    """The text for what --json writes."""
    settings = results["setup"] | results["settings"]
    parts = [", ".join(f"{name}: {value}" for name, value in settings.items() if value is not None)]
    for drafter in results["drafters"]:
        header = ["speed-up", "with first pass", "tokens/s", "tokens a pass", "drafting, s", "verifying, s"]
        rows = [[drafter["name"], *header, "kept of drafted, by depth"]]
        rows += [[task, *_cells(totals)] for task, totals in [*drafter["tasks"].items(), ("all", drafter["all"])]]
        parts.append(table(rows))
        if drafter["matches_plain"] is not None:
            parts.append(_verdict(drafter))
    parts.append(
        "Above 1x is faster than plain decoding. The figures leave out each answer's first pass, in which a drafter "
        "reads the prompt."
    )
    cost = results["pass_cost"]
    times = cost["ms_by_rows"]
    in_ms = ["ms", *(f"{time:.2f}" for time in times.values())]
    in_steps = ["against one row", *(f"{time / times['1']:.2f}x" for time in times.values())]
    parts.append(table([["rows in a pass", *times], in_ms, in_steps]))
    if cost["tree_of_16_ms"]:
        parts.append(f"A tree of 16 nodes takes {cost['tree_of_16_ms'] / times['16']:.2f}x the time of a chain of 16.")
    return "\n\n".join(parts)


def _cells(totals: dict[str, Any]) -> list[str]:
    depths = zip(totals["accepted_by_depth"][:_DEPTHS_SHOWN], totals["drafted_by_depth"], strict=False)
    return [
        shown(totals["speed_up"], "{:.2f}x"),
        shown(totals["speed_up_with_first_pass"], "{:.2f}x"),
        shown(totals["tokens_per_second"], "{:.1f}"),
        shown(totals["tokens_per_pass"], "{:.2f}"),
        f"{totals['draft_seconds']:.2f}",
        f"{totals['verify_seconds']:.2f}",
        " ".join(f"{accepted}/{drafted}" for accepted, drafted in depths),
    ]


def shown(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def _verdict(drafter: dict[str, Any]) -> str:
    if drafter["matches_plain"]:
        return f"{drafter['name']} gave the tokens of plain decoding for every question."
    numbers = ", ".join(str(index + 1) for index in drafter["differing_questions"])
    return f"{drafter['name']} gave OTHER TOKENS than plain decoding for the questions {numbers}."


def require_matches(results: dict[str, Any]) -> None:
    """Other tokens are a fault, unless these operators round by the size of a pass."""
    for drafter in results["drafters"]:
        if drafter["matches_plain"] is False and results["is_invariant"]:
            raise GenloopError(f"{_verdict(drafter)} On these kernels that is a fault, so its figures do not count.")
