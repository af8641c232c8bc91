"""The figures and tables of `--drafter`, from the runs that drafting.py has timed."""

import itertools
from collections.abc import Sequence
from typing import Any

from genloop.bench.report import table
from genloop.errors import GenloopError

PLAIN = "plain"
_DEPTHS_SHOWN = 6


def summary(name: str, runs: list[dict[str, Any]], *, must_match: bool) -> dict[str, Any]:
    pairs = list(
        zip(
            [run for run in runs if run["drafter"] == name],
            [run for run in runs if run["drafter"] == PLAIN],
            strict=True,
        )
    )
    tasks = dict.fromkeys(run["task"] for run in runs)
    differing = sorted({run["question"] for run, plain in pairs if run["ids"] != plain["ids"]})
    return {
        "name": name,
        "tasks": {task: _totals([pair for pair in pairs if pair[0]["task"] == task]) for task in tasks},
        "all": _totals(pairs),
        "matches_plain": not differing if must_match else None,
        "differing_questions": differing if must_match else None,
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
