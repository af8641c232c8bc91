"""Speculation, constraints and saved sequences, each against genloop's own plain decoding, in one process."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import genloop
from genloop.bench.suite import TEXT
from genloop.bench.workloads import timed
from genloop.decoding.speculation import Drafter
from genloop.progress import track

_TOKENS = 96
_LENGTHS = (None, 1, 2, 4, 8)
# Each task is a request and how its answer begins.
_EDIT = (f"Copy this paragraph, but change forty to fifty.\n\n{TEXT}", TEXT[:19])
_EXPLAIN = ("Explain, step by step, how to make a cup of tea.", "")
_INVENT = ("Invent a strange story.", "")
_PERSON = "Describe a made-up lighthouse keeper as JSON."
_SCHEMAS: dict[str, dict[str, Any]] = {
    "one long string": {
        "type": "object",
        "properties": {"story": {"type": "string", "minLength": 400}},
        "required": ["story"],
    },
    "many keys": {
        "type": "object",
        "properties": {
            key: {"type": "boolean"}
            for key in (
                "is_married",
                "has_children",
                "owns_a_boat",
                "likes_the_winter",
                "keeps_a_diary",
                "can_swim_well",
            )
        },
        "additionalProperties": False,
    },
}
_SCHEMAS["many keys"]["required"] = list(_SCHEMAS["many keys"]["properties"])

Options = Callable[[], dict[str, Any]]


def measure(model: genloop.Model, drafter: Drafter, rounds: int) -> list[dict[str, Any]]:
    """Rows of name, speed-up and acceptance. The prompts' prefill is left out."""

    def hot() -> dict[str, Any]:
        return {"sampler": genloop.Sampler(temperature=5, seed=0), "min_tokens": _TOKENS}

    rows = []
    tasks: list[tuple[str, tuple[str, str], Options, tuple[int | None, ...]]] = [
        ("editing", _EDIT, dict, _LENGTHS),
        ("explaining", _EXPLAIN, dict, _LENGTHS),
        ("unpredictable", _INVENT, hot, (None,)),
    ]
    for task, prompt, base, lengths in tasks:
        variants = {
            f"{task}, draft {'adapts' if length is None else f'of {length}'}": {
                "drafter": drafter,
                "draft_tokens": length,
            }
            for length in lengths
        }
        rows += _against_plain(model, prompt, base, variants, rounds)
    schemas = {f"JSON, {name}": {"constraint": genloop.JsonSchema(schema)} for name, schema in _SCHEMAS.items()}
    return [*rows, *_against_plain(model, (_PERSON, ""), dict, schemas, rounds), _restoring(model, rounds)]


def _against_plain(
    model: genloop.Model, prompt: tuple[str, str], base: Options, variants: dict[str, dict[str, Any]], rounds: int
) -> list[dict[str, Any]]:
    start = model.sequence(model.prepare(prompt[0]) if model.has_chat_template else prompt[0])
    start.append(prompt[1])
    start.logits()
    samples: dict[str, list[genloop.Stats]] = {name: [] for name in ("plain", *variants)}
    for _ in track(range(rounds), next(iter(variants))):
        for name, stats in samples.items():
            with start.fork() as sequence:
                stats.append(sequence.generate(max_tokens=_TOKENS, **base(), **variants.get(name, {})).stats)

    def seconds_per_token(stats: genloop.Stats) -> float:
        """The first token comes from the prompt's logits. What was done ahead for later ones counts."""
        return (stats.first_token_seconds + stats.decode_seconds) / max(stats.new_tokens - 1, 1)

    plain = list(map(seconds_per_token, samples.pop("plain")))
    return [
        {
            "name": name,
            "speed_up": statistics.median(a / seconds_per_token(b) for a, b in zip(plain, stats, strict=True)),
            "drafted": sum(each.drafted for each in stats),
            "accepted": sum(each.accepted for each in stats),
        }
        for name, stats in samples.items()
    ]


def _restoring(model: genloop.Model, rounds: int) -> dict[str, Any]:
    length = min(2000, model.context_length)
    sequence = model.sequence((model.encode(TEXT) * length)[:length])
    prefill = timed(sequence.logits)
    with tempfile.TemporaryDirectory() as folder:
        sequence.save(path := Path(folder) / "sequence.safetensors")
        sequence.close()
        restore = statistics.median(timed(lambda: model.restore(path).logits()) for _ in range(rounds))
    return {
        "name": f"restoring {length} tokens, against their prefill",
        "speed_up": prefill / restore,
        "drafted": 0,
        "accepted": 0,
    }
