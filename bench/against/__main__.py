"""Compares the working tree with a commit: `python -m bench.against COMMIT`.

It checks that logits, seeded tokens and converted graphs have the same bits, and that the commit's saved sequences
open. Then it times both, interleaved.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from genloop.bench.report import table

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEASURES = ["decode at 32", "decode at 2,000", "Python in a step", "prefill of 512", "8 prompts together"]
_SPIN_SECONDS = 0.005  # until the other side's idle threads have gone to sleep


def start(checkout: Path, cache: Path, script: str, *arguments: object, **options: Any) -> "subprocess.Popen[str]":
    environment = os.environ | {"PYTHONPATH": str(checkout), "GENLOOP_CACHE": str(cache)}
    command = [sys.executable, str(HERE / script), *map(str, arguments)]
    return subprocess.Popen(command, cwd=checkout, env=environment, text=True, **options)


def compare_bits(checkout: Path, scratch: Path) -> bool:
    before = scratch / "before"
    after = scratch / "after"
    for root, folders in ((checkout, [before]), (ROOT, [after, before])):
        if start(root, scratch / "cache", "record.py", *folders).wait():
            sys.exit(f"Recording failed in {root}.")
    old, new = (json.loads((folder / "digests.json").read_text()) for folder in (before, after))
    differing = [name for name in old if old[name] != new.get(name)]
    print(*differing, f"{len(old) - len(differing)} of {len(old)} results have the same bits.", sep="\n")
    return not differing


def compare_times(checkout: Path, scratch: Path, model: str, measures: list[str], rounds: int) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        start(checkout, scratch / "cache", "timing.py", model, **pipes) as old,
        start(ROOT, scratch / "cache", "timing.py", model, **pipes) as new,
    ):
        old.stdout.readline()
        rows = [["milliseconds", "before", "after", "after / before"]]
        known = new.stdout.readline().strip().split("\t")
        if unknown := set(measures) - set(known):
            sys.exit(f"There is no measure {min(unknown)!r}. Choose from: {'; '.join(known)}.")
        for name in measures:
            samples = {old: [], new: []}
            for number in range(rounds):
                for side in (old, new) if number % 2 else (new, old):
                    time.sleep(_SPIN_SECONDS)
                    print(name, file=side.stdin, flush=True)
                    samples[side].append(float(side.stdout.readline()))
            ratio = statistics.median(b / a for a, b in zip(samples[old], samples[new], strict=True))
            rows.append([name, *(f"{1e3 * statistics.median(samples[side]):.3f}" for side in samples), f"{ratio:.3f}"])
    print(table(rows))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", choices=["bits", "times"])
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--measures", nargs="+", default=MEASURES, help="from bench/against/timing.py")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        checkout = scratch / "checkout"
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", "--shared", ROOT, checkout], check=True)
        commit = subprocess.check_output(["git", "rev-parse", args.commit], cwd=ROOT, text=True).strip()
        subprocess.run(["git", "checkout", "--quiet", commit], cwd=checkout, check=True)
        is_same = args.only == "times" or compare_bits(checkout, scratch)
        if args.only != "bits":
            compare_times(checkout, scratch, args.model, args.measures, args.rounds)
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
