"""A decode step by its threads, alone and beside a program that keeps a core busy: `python -m bench.threads`."""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from unittest import mock

import genloop
from genloop.runtime import cores, stage

STEPS = 48
TARGET = 2  # the most threads may take this many times as long as the best number


@contextlib.contextmanager
def busy_cores(count: int) -> Iterator[None]:
    programs = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for program in programs:
            program.kill()
            program.wait()


def step_seconds(sequence: genloop.Sequence, first_token: int) -> float:
    """The mean, since a median would hide the steps that stall."""
    started = time.perf_counter()
    for token in range(first_token, first_token + STEPS):
        sequence.append(token)
        sequence.logits()
    seconds = time.perf_counter() - started
    sequence.rewind(STEPS)
    return seconds / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 3, 8, 16])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--uncapped", action="store_true", help="open them all, even if they cannot run at once")
    args = parser.parse_args()
    most = max(args.threads) if args.uncapped else cores.most_threads()
    sequences = {}
    with mock.patch.object(stage, "most_threads", lambda: most):
        for threads in args.threads:
            model = genloop.load(args.model, device="cpu", precision="int4", threads=threads, prefix_reuse=False)
            sequences[threads] = model.sequence(list(range(10, 42)))
            step_seconds(sequences[threads], 10)
    print(f"Milliseconds a step, by the threads asked for. At most {most} are opened.")
    for busy in (0, 1):
        with busy_cores(busy):
            rounds = [[step_seconds(each, 11 + n) for each in sequences.values()] for n in range(args.rounds)]
        medians = dict(zip(sequences, map(statistics.median, zip(*rounds, strict=True)), strict=True))
        figures = "  ".join(f"{threads}: {1e3 * seconds:.2f}" for threads, seconds in medians.items())
        ratio = medians[max(medians)] / min(medians.values())
        print(f"{busy} cores busy  {figures}  ({max(medians)} take {ratio:.2f} times the best; the target is {TARGET})")


if __name__ == "__main__":
    main()
