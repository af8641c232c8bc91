"""What the comparisons with other runtimes share: contenders in other environments, and tables of their times."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from genloop.bench.contender import Contender, Worker, ask_in_turn
from genloop.bench.report import ratio_legend, table
from scripts import environments

THREADS = 2
_REST_SECONDS = 0.3


@dataclass(frozen=True)
class Peer(Contender):
    """A contender whose backend is in bench/peers."""

    python: Path | None = None  # of the environment that has its runtime, if not this one

    def interpreter(self) -> tuple[str, dict[str, str]]:
        own_python, environment = super().interpreter()
        return str(self.python or own_python), environment | {"PYTHONPATH": str(environments.ROOT)}


def genloop_peer(name: str, settings: dict[str, Any]) -> Peer:
    return Peer(name, "bench.peers.streaming:StreamingBackend", settings)


def genai_peer(settings: dict[str, Any]) -> Peer:
    return Peer("genai", "bench.peers.genai:GenaiBackend", settings, environments.reference())


def interleaved(workers: dict[str, Worker], requests: Iterable[list[Any]]) -> dict[str, list[Any]]:
    """Each worker's answers to these requests. All workers answer one request before any gets the next."""
    rounds = [ask_in_turn(workers, *request, rest_seconds=_REST_SECONDS) for request in requests]
    return {name: [answers[name] for answers in rounds] for name in workers}


def print_times(measures: dict[str, dict[str, list[float]]]) -> None:
    """Prints median milliseconds, and how many times the first contender's they are."""
    names = list(next(iter(measures.values())))
    rows = [["ms", *names]]
    for measure, samples in measures.items():
        medians = [1e3 * statistics.median(samples[name]) for name in names]
        rows.append([measure, *(f"{median:,.1f} ({median / medians[0]:.2f}x)" for median in medians)])
    print(table(rows), ratio_legend(names[0]), sep="\n\n", flush=True)
