"""What the benchmarks of one model each share."""

import contextlib
import statistics
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from genloop.bench.contender import Contender, Worker
from genloop.bench.report import table

THREADS = 2
OURS = "genloop.bench.runner:GenloopRunner"
PEER_PATH = {"PYTHONPATH": str(Path(__file__).resolve().parent.parent)}


@contextlib.contextmanager
def started(*contenders: Contender) -> Iterator[dict[str, Worker]]:
    with contextlib.ExitStack() as stack:
        workers = {each.name: stack.enter_context(each.started()) for each in contenders}
        for worker in workers.values():
            worker.ask("ready")
        yield workers


def interleaved(workers: dict[str, Worker], requests: Iterable[list[Any]]) -> dict[str, list[Any]]:
    """Each worker's answers. They take turns, with a rest for the last one's threads to stop spinning."""
    answers: dict[str, list[Any]] = {name: [] for name in workers}
    for request in requests:
        for name, worker in workers.items():
            time.sleep(0.3)
            answers[name].append(worker.ask(*request))
    return answers


def print_times(measures: dict[str, dict[str, list[float]]]) -> None:
    """Median milliseconds, and how many times the first contender's they are."""
    names, rows = list(next(iter(measures.values()))), []
    for measure, samples in measures.items():
        medians = [1e3 * statistics.median(samples[name]) for name in names]
        rows.append([measure, *(f"{median:,.1f} ({median / medians[0]:.2f}x)" for median in medians)])
    print(table([["ms", *names], *rows]), flush=True)
