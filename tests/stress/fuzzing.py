"""Runs seeded cases in a child process, under caps on time and memory."""

import collections
import os
import random
import resource
import tempfile
import traceback
import warnings
from pathlib import Path

import genloop
from tests.stress.support import SEED, Child, scaled

SECONDS = 30  # for a case
RESIDENT, ADDRESSES = 2 << 30, 8 << 30  # bytes: past the first a case fails, and past the second nothing is granted


class Notes(list):
    """What a case has changed. It is on disk too, in case the process dies."""

    def __init__(self, path):
        self._path = path
        path.write_text("")

    def append(self, note):
        super().append(note)
        self._path.write_text(ascii(self))


def _outcomes(target, arguments, numbers, home):
    """`target` returns a function `(rng, folder, notes)`, which raises unless its result is right."""
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESSES, ADDRESSES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    os.dup2(os.open(home / "stderr", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    case = target(*arguments)
    yield
    for number in numbers:
        notes = Notes(home / "notes")
        with tempfile.TemporaryDirectory(dir=home) as folder:
            try:
                case(random.Random(f"{SEED} {number}"), Path(folder), notes)
                outcome = "accepted"
            except genloop.GenloopError:
                outcome = "refused"
            except BaseException as error:  # a panic in a Rust library is no Exception
                frames = traceback.extract_tb(error.__traceback__)
                frame = [each for each in frames if "/lib/python" not in each.filename][-1]
                outcome = f"{error!a:.160} at {frame.filename}:{frame.lineno}"
        if (peak := resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10) > RESIDENT:
            yield f"it took {peak >> 20} MiB: {outcome}"
        else:
            yield outcome
        if outcome not in ("accepted", "refused") or peak > RESIDENT:
            return


def fuzz(count, home, target, *arguments):
    numbers, counts, faults = collections.deque(range(scaled(count))), collections.Counter(), []
    while numbers:
        with Child(_outcomes, target, arguments, list(numbers), home) as child:
            try:
                child.receive()
            except EOFError:
                raise AssertionError((home / "stderr").read_text()) from None
            while numbers:
                number = numbers.popleft()
                try:
                    outcome = child.receive(SECONDS)
                except (EOFError, TimeoutError) as error:
                    outcome = f"the process hangs or has died ({error!r}, status {child.process.exitcode})"
                if outcome not in ("accepted", "refused"):
                    faults.append(f"case {number}, {(home / 'notes').read_text()}: {outcome}")
                    break
                counts[outcome] += 1
    print(dict(counts), *faults, sep="\n")
    assert not faults, "\n".join(faults)
