"""The size and seed of a run, and child processes that start quickly. POSIX only."""

import contextlib
import multiprocessing
import os
import signal
import time

SEED = int(os.environ.get("GENLOOP_STRESS_SEED", "1"))
_SCALE = float(os.environ.get("GENLOOP_STRESS_SCALE", "1"))

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["genloop.loader", "genloop.converter.folder", "genloop.graph.pipeline", "filelock", "pytest", "hypothesis"]
)


def scaled(count):
    return max(1, round(count * _SCALE))


class Child:
    """Runs a generator function in a process group of its own. What it yields arrives through `receive`."""

    def __init__(self, function, *arguments, **environment):
        self._pipe, theirs = _FORKS.Pipe(duplex=False)
        self.process = _FORKS.Process(target=_serve, args=(theirs, function, arguments, {**os.environ, **environment}))
        self.process.start()
        theirs.close()
        self.receive()

    def receive(self, seconds=600):
        """EOFError if the child has ended."""
        if not self._pipe.poll(seconds):
            raise TimeoutError(f"nothing for {seconds} s")
        return self._pipe.recv()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.join()
        self._pipe.close()


def _serve(pipe, function, arguments, environment):
    os.setpgid(0, 0)
    os.environ.update({name: str(value) for name, value in environment.items()})
    pipe.send(None)
    for value in function(*arguments):
        pipe.send(value)


def finish(function, *arguments, **environment):
    """For a function that yields when it is ready, and then its result: that result, and the seconds between."""
    with Child(function, *arguments, **environment) as child:
        child.receive()
        start = time.monotonic()
        return child.receive(), time.monotonic() - start


def litter(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob(".*"))
