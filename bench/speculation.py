"""Measures the built-in drafters against their targets, with onnxruntime-genai's own speculation beside them.

    python -m bench.speculation QUESTIONS --folder results

Its parts are `large` (the drafters and both acceptance rules, on one reading of each prompt), `small` (the draft model
itself with SuffixDrafter) and `genai`. Each writes its JSON into the folder, so they can be run apart. genai gets the
prompts' ids, threads and number of tokens of `large`, on its own int4 exports of the two models.
"""

import argparse
import collections
import json
import math
import sys
from pathlib import Path
from typing import Any

from bench.racing import THREADS, Peer, interleaved
from genloop.bench.command import execute, make_parser
from genloop.bench.contender import start_all
from genloop.bench.drafting import Variant
from genloop.bench.drafting_report import PLAIN, ratio, shown
from genloop.bench.report import table
from genloop.cli.main import guarded
from genloop.errors import InputError
from genloop.storage.files import read_json, write_json
from scripts import environments
from scripts.exports import genai_export

# Each way's name -> whether it has the draft model, its session options, and its speculative options.
WAYS: dict[str, tuple[bool, dict[str, str], dict[str, int]]] = {
    PLAIN: (False, {}, {}),
    "draft": (True, {}, {"max_draft_tokens": 4}),  # genai's defaults
    "draft-short-spin": (True, {"session.intra_op.spin_duration_us": "1000"}, {"max_draft_tokens": 4}),  # as genloop's
    "draft-adaptive": (True, {}, {"min_adaptive_k": 2}),
    "ngram": (False, {}, {"ngram_size": 3, "max_draft_tokens": 4}),
}
PARTS = ["large", "small", "genai"]
_MATCH = "match at temperature 1"
_REJECTION = "rejection at temperature 1"


def time_drafters(args: argparse.Namespace, part: str) -> None:
    flags = [f"--questions={args.questions}", f"--per-task={args.per_task}", f"--max-tokens={args.max_tokens}"]
    flags += ["--device=cpu", "--precision=int4", f"--threads={args.threads}", f"--json={args.folder / part}.json"]
    sampled = []
    if part == "large":
        flags += [args.model, "--rounds=1", *(f"--drafter={name}" for name in (args.draft_model, "suffix", "lookup"))]
        # A fixed size, so that both rules judge drafts of one length and no clock has a say.
        rules = {_MATCH: "match", _REJECTION: "rejection"}
        sampled = [Variant(name, args.draft_model, rule, 1.0, args.sampled_draft) for name, rule in rules.items()]
    else:
        flags += [args.draft_model, "--rounds=3", "--drafter=suffix"]  # its steps are short, and so noisier
    execute(make_parser("", "").parse_args(flags), more_variants=sampled)


def large_figures(results: dict[str, Any]) -> list[list[str]]:
    draft_model, suffix, lookup, match, rejection = results["drafters"]
    has_avx512 = results["setup"]["kernels"] == "avx512"
    greedy = {"DraftModel": draft_model, "SuffixDrafter": suffix, "PromptLookup": lookup}
    worst, name, task = min(
        (totals["speed_up"], name, task)
        for name, drafter in greedy.items()
        for task, totals in drafter["tasks"].items()
        if totals["speed_up"]
    )
    cost = results["pass_cost"]
    more_tokens = ratio(rejection["all"]["tokens_per_pass"], match["all"]["tokens_per_pass"])
    return [
        _figure("DraftModel", draft_model["all"]["speed_up"], least=1.8 if has_avx512 else 1.3),
        _figure("SuffixDrafter", suffix["all"]["speed_up"], least=1.3 if has_avx512 else 1.12),
        _figure(f"the worst task: {task}, with {name}", worst, least=0.97),
        _figure("a tree of 16, against a chain", cost["tree_of_16_ms"] / cost["ms_by_rows"]["16"], most=1.1),
        _figure("rejection's tokens a pass, against match's", more_tokens, least=1.2),
    ]


def small_figures(results: dict[str, Any]) -> list[list[str]]:
    return [_figure("the draft model with SuffixDrafter", results["drafters"][0]["all"]["speed_up"], least=0.97)]


def _figure(name: str, value: float | None, least: float = 0.0, most: float = math.inf) -> list[str]:
    is_met = value is not None and least <= value <= most
    return [name, shown(value, "{:.3f}x"), f">= {least}" if least else f"<= {most}", "met" if is_met else "MISSED"]


def genai_runs(args: argparse.Namespace, ours: dict[str, Any], questions: list[int]) -> dict[str, list[Any]]:
    peers = []
    for name in dict.fromkeys([PLAIN, *args.ways]):
        has_draft, session_options, speculation = WAYS[name]
        settings = {
            "source": str(genai_export(args.model, "int4")),
            "draft": str(genai_export(args.draft_model, "int4")) if has_draft else None,
            "session_options": session_options | {"intra_op_num_threads": ours["setup"]["threads"]},
            "speculation": speculation,
        }
        peers.append(Peer(name, "bench.peers.genai_speculation:SpeculatingBackend", settings, environments.reference()))
    prompts = [ours["questions"][index]["ids"] for index in questions]
    with start_all(peers) as workers:
        interleaved(workers, [["answer", prompts[0][:8], 8]])  # warms up
        return interleaved(workers, [["answer", ids, ours["settings"]["max_tokens"]] for ids in prompts])


def rows_of(runtime: str, runs: dict[str, list[Any]]) -> list[list[str]]:
    def per(name: str, key: str) -> float | None:
        return ratio(sum(run["tokens"] for run in runs[name]), sum(run[key] for run in runs[name]))

    rows = []
    for name, own in runs.items():
        same = sum(run["ids"] == plain["ids"] for run, plain in zip(own, runs[PLAIN], strict=True))
        speed_up = ratio(per(name, "seconds"), per(PLAIN, "seconds"))
        figures = [
            shown(per(name, "seconds"), "{:.1f}"),
            shown(speed_up, "{:.2f}x"),
            shown(per(name, "passes"), "{:.2f}"),
        ]
        rows.append([f"{runtime}, {name}", *figures, f"{same} of {len(own)}"])
    return rows


def compare_with_genai(args: argparse.Namespace) -> None:
    if not _has_results(args.folder / "large.json"):
        raise InputError(f"genai takes its prompts from {args.folder / 'large.json'}. Run the part `large` first.")
    ours = read_json(args.folder / "large.json")
    by_task = collections.defaultdict(list)
    for index, question in enumerate(ours["questions"]):
        by_task[question["task"]].append(index)
    questions = [index for indices in by_task.values() for index in indices[: args.genai_per_task]]
    our_runs: dict[str, list[Any]] = {PLAIN: []}
    for run in ours["runs"]:
        if run["question"] in questions and run["drafter"] not in (_MATCH, _REJECTION):
            our_runs.setdefault(run["drafter"], []).append(run)
    theirs = genai_runs(args, ours, questions)
    header = ["", "tokens/s", "against its own plain decoding", "tokens a pass", "answers equal to plain"]
    print(f"genloop: {json.dumps(ours['setup'])}\ngenai: {args.model}, drafted by {args.draft_model}\n")
    print(table([header, *rows_of("genloop", our_runs), *rows_of("genai", theirs)]))
    write_json(args.folder / "genai.json", {"questions": questions, "genloop": our_runs, "genai": theirs})


def _has_results(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0  # a part that was interrupted leaves an empty file


def measure(args: argparse.Namespace) -> None:
    args.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for part, figures in {"large": large_figures, "small": small_figures}.items():
        if part in args.parts:
            time_drafters(args, part)
            print(flush=True)
        if _has_results(args.folder / f"{part}.json"):
            rows += figures(read_json(args.folder / f"{part}.json"))
    if rows:
        print(table([["", "measured", "target", ""], *rows]), end="\n\n", flush=True)
    if "genai" in args.parts:
        compare_with_genai(args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Measures speculation against its targets, and beside genai's.")
    parser.add_argument("questions", type=Path, help="Spec-Bench's JSONL")
    parser.add_argument("--folder", type=Path, required=True, help="for each part's JSON")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a hub id")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id")
    parser.add_argument("--per-task", type=int, default=2, metavar="N", help="the first N questions of each task")
    parser.add_argument("--genai-per-task", type=int, default=1, metavar="N", help="how many of those genai gets")
    parser.add_argument("--max-tokens", type=int, default=128, metavar="N")
    parser.add_argument("--sampled-draft", type=int, default=4, metavar="N", help="tokens, at temperature 1")
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=["draft"], help="of genai's")
    sys.exit(guarded(lambda: measure(parser.parse_args())))
