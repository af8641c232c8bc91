"""Speculation, constraints and saved sequences, each against genloop's own plain decoding, in one process."""

import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import genloop
from genloop.bench.suite import TEXT
from genloop.bench.workloads import timed
from genloop.decoding.drafts import Drafter
from genloop.progress import track

_TOKENS = 96
_DRAFT_LENGTHS = (None, 1, 2, 4, 8)  # None lets genloop adapt the length
# Each task is a request and how its answer begins.
_EDIT = (f"Copy this paragraph, but change forty to fifty.\n\n{TEXT}", TEXT[:19])
_EXPLAIN = ("Explain, step by step, how to make a cup of tea.", "")
_INVENT = ("Invent a strange story.", "")
_PERSON = ("Describe a made-up lighthouse keeper as JSON.", "")
_KEYS = ["is_married", "has_children", "owns_a_boat", "likes_the_winter", "keeps_a_diary", "can_swim_well"]
_SCHEMAS: dict[str, dict[str, Any]] = {
    "one long string": {
        "type": "object",
        "properties": {"story": {"type": "string", "minLength": 400}},
        "required": ["story"],
    },
    "many keys": {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in _KEYS},
        "additionalProperties": False,
        "required": _KEYS,
    },
}


def measure(model: genloop.Model, drafter: Drafter | None, rounds: int) -> list[dict[str, Any]]:
    """Rows of name, speed-up and acceptance. The prompts' prefill is left out."""
    schemas = {f"JSON, {name}": {"constraint": genloop.JsonSchema(schema)} for name, schema in _SCHEMAS.items()}
    rows = []
    if drafter is not None:
        rows += _against_plain(model, _EDIT, _drafting("editing", drafter, _DRAFT_LENGTHS), rounds)
        rows += _against_plain(model, _EXPLAIN, _drafting("explaining", drafter, _DRAFT_LENGTHS), rounds)
        rows += _against_plain(model, _INVENT, _drafting("unpredictable", drafter, [None]), rounds, unpredictable=True)
    rows += _against_plain(model, _PERSON, schemas, rounds)
    return [*rows, _restoring(model, rounds)]


def _drafting(task: str, drafter: Drafter, lengths: Iterable[int | None]) -> dict[str, dict[str, Any]]:
    """The options of `generate` for each draft length, by the name of its row."""
    variants = {}
    for length in lengths:
        name = f"{task}, draft adapts" if length is None else f"{task}, draft of {length}"
        variants[name] = {"drafter": drafter, "draft_tokens": length}
    return variants


def _against_plain(
    model: genloop.Model,
    task: tuple[str, str],
    variants: dict[str, dict[str, Any]],
    rounds: int,
    *,
    unpredictable: bool = False,
) -> list[dict[str, Any]]:
    """One row for each variant. With `unpredictable`, all sample at a high temperature; otherwise all are greedy."""
    request, beginning = task
    prompt = model.sequence(model.prepare(request) if model.has_chat_template else request)
    prompt.append(beginning)
    prompt.logits()

    def generate(**options: Any) -> genloop.Stats:
        if unpredictable:
            options |= {"sampler": genloop.Sampler(temperature=5, seed=0), "min_tokens": _TOKENS}
        if isinstance(drafter := options.get("drafter"), genloop.SuffixDrafter):
            drafter.forget()  # or it would recite the answer of the run before
        with prompt.fork() as sequence:
            return sequence.generate(max_tokens=_TOKENS, **options).stats

    plain_runs = []
    variant_runs: dict[str, list[genloop.Stats]] = {name: [] for name in variants}
    for _ in track(range(rounds), next(iter(variants))):
        plain_runs.append(generate())
        for name, options in variants.items():
            variant_runs[name].append(generate(**options))

    rows = []
    for name, runs in variant_runs.items():
        pairs = zip(plain_runs, runs, strict=True)
        speed_up = statistics.median(_seconds_per_token(plain) / _seconds_per_token(run) for plain, run in pairs)
        drafted = sum(run.drafted for run in runs)
        accepted = sum(run.accepted for run in runs)
        rows.append({"name": name, "speed_up": speed_up, "drafted": drafted, "accepted": accepted})
    return rows


def _seconds_per_token(stats: genloop.Stats) -> float:
    """The first token needs no pass and is not counted. Its time is, since a draft for later tokens may run in it."""
    return (stats.first_token_seconds + stats.decode_seconds) / max(stats.new_tokens - 1, 1)


def _restoring(model: genloop.Model, rounds: int) -> dict[str, Any]:
    length = min(2000, model.context_length)
    tokens = (model.encode(TEXT) * length)[:length]
    speed_ups = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sequence.safetensors"
        for _ in range(rounds):
            with model.sequence(tokens) as sequence:
                prefill = timed(sequence.logits)
                sequence.save(path)
            speed_ups.append(prefill / timed(lambda: model.restore(path).logits()))
    return {
        "name": f"restoring {length} tokens, against their prefill",
        "speed_up": statistics.median(speed_ups),
        "drafted": 0,
        "accepted": 0,
    }
