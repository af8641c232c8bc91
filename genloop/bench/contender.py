"""The measuring side of a worker process."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil

from genloop.errors import GenloopError


class Worker:
    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self._name, self._process = name, process

    def ask(self, workload: str, *arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):  # its last words say why
            print(json.dumps([workload, *arguments]), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in answer:
            raise GenloopError(f"Measuring {self._name} failed: {answer['error']}")
        return answer["result"]

    def resident(self) -> int:
        return psutil.Process(self._process.pid).memory_info().rss

    def peak_during(self, workload: str, *arguments: Any) -> int:
        """The most resident bytes seen, looking every millisecond."""
        samples, done = [self.resident()], threading.Event()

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
    name: str
    runner: str  # module:class
    settings: dict[str, Any]
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)
    batches: bool = True  # whether its runner has `beam_steps` and `many`

    @contextlib.contextmanager
    def started(self) -> Iterator[Worker]:
        command = [self.python, "-m", "genloop.bench.worker", self.runner, json.dumps(self.settings)]
        pipe = subprocess.PIPE
        # An installed package has its bytecode, so a working copy must not be timed compiling its own.
        environment = os.environ | self.environment | {"PYTHONDONTWRITEBYTECODE": ""}
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
        try:
            yield Worker(self.name, process)
        finally:
            process.kill()
            process.communicate()
