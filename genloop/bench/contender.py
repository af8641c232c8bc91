"""Starts each contender in a worker process of its own, and sends it requests. worker.py is the other end."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from genloop.cli.streams import naming_broken_pipes
from genloop.errors import GenloopError

GENLOOP_BACKEND = "genloop.bench.backend:GenloopBackend"


class Worker:
    """A contender's running process."""

    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self._name = name
        self._process = process

    def ask(self, workload: str, *arguments: Any) -> Any:
        """Runs a function of workloads.py, or a method of the backend, in the process, and returns its result."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError), naming_broken_pipes():  # it has ended, and its last answer says why
            print(json.dumps([workload, *arguments]), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in answer:
            raise GenloopError(f"Measuring {self._name} failed: {answer['error']}")
        return answer["result"]

    def resident(self) -> int:
        return psutil.Process(self._process.pid).memory_info().rss

    def peak_during(self, workload: str, *arguments: Any) -> int:
        """The most resident bytes during a workload, sampled every millisecond."""
        samples = [self.resident()]
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.001):
                samples.append(self.resident())

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            self.ask(workload, *arguments)
        finally:
            done.set()
            watcher.join()
        return max(*samples, self.resident())


@dataclass(frozen=True)
class Contender:
    """One column of the results."""

    name: str
    backend: str  # module:class
    settings: dict[str, Any]  # the arguments of that class

    def interpreter(self) -> tuple[str, dict[str, str]]:
        """The Python that runs the worker, and its environment variables."""
        # An installed package has its bytecode, so a working copy must not be timed compiling its own.
        return sys.executable, os.environ | {"PYTHONDONTWRITEBYTECODE": ""}

    @contextlib.contextmanager
    def started(self) -> Iterator[Worker]:
        """Does not wait for the model to load."""
        python, environment = self.interpreter()
        command = [python, "-m", "genloop.bench.worker", self.backend, json.dumps(self.settings)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)
        try:
            yield Worker(self.name, process)
        finally:
            process.kill()
            process.communicate()


@contextlib.contextmanager
def start_all(contenders: Iterable[Contender]) -> Iterator[dict[str, Worker]]:
    """The contenders' workers by name, once all have loaded their models."""
    with contextlib.ExitStack() as stack:
        workers = {contender.name: stack.enter_context(contender.started()) for contender in contenders}
        for worker in workers.values():
            worker.ask("ready")
        yield workers


def ask_in_turn(workers: dict[str, Worker], *request: Any, rest_seconds: float = 0.15) -> dict[str, Any]:
    """Each worker's answer to one request. The rest before each lets the previous worker's threads stop spinning."""
    answers = {}
    for name, worker in workers.items():
        time.sleep(rest_seconds)
        answers[name] = worker.ask(*request)
    return answers
