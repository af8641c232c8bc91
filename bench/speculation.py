"""Puts onnxruntime-genai's own speculation beside what `python -m genloop.bench --drafter ... --json FILE` measured.

    python -m bench.speculation FILE

genai gets the same prompts' ids, threads and number of tokens, on its own int4 exports of the two models.
"""

import argparse
import collections
import json
import sys
from pathlib import Path
from typing import Any

from bench.racing import Peer, interleaved
from genloop.bench.contender import start_all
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


def compare(args: argparse.Namespace) -> None:
    ours = read_json(args.results)
    if "drafters" not in ours or ours["settings"]["temperature"]:
        raise InputError(f"{args.results} is not from a greedy run of python -m genloop.bench --drafter ... --json.")
    by_task = collections.defaultdict(list)
    for index, question in enumerate(ours["questions"]):
        by_task[question["task"]].append(index)
    questions = [index for indices in by_task.values() for index in indices[: args.per_task]]
    our_runs: dict[str, list[Any]] = {PLAIN: []}
    for run in ours["runs"]:
        if run["question"] in questions:
            our_runs.setdefault(run["drafter"], []).append(run)
    theirs = genai_runs(args, ours, questions)
    header = ["", "tokens/s", "against its own plain decoding", "tokens a pass", "answers equal to plain"]
    print(f"genloop: {json.dumps(ours['setup'])}\ngenai: {args.model}, drafted by {args.draft_model}\n")
    print(table([header, *rows_of("genloop", our_runs), *rows_of("genai", theirs)]))
    if args.json:
        write_json(args.json, {"questions": questions, "genloop": our_runs, "genai": theirs})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Puts onnxruntime-genai's speculation beside genloop's.")
    parser.add_argument("results", type=Path, help="what genloop's benchmark wrote")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="the hub id of that run's model")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=["draft"])
    parser.add_argument("--per-task", type=int, metavar="N", help="only the first N questions of each task")
    parser.add_argument("--json", type=Path, metavar="FILE")
    sys.exit(guarded(lambda: compare(parser.parse_args())))
