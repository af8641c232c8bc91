"""How many threads this process may use. Left alone, onnxruntime pins a thread to each of the machine's cores."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESSORS = Path("/sys/devices/system/cpu")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def thread_limit() -> int | None:
    """One for each physical core in the affinity mask, within the CPU quota. None if the whole machine is free."""
    machine = set(range(os.cpu_count() or 1))
    allowed = _affinity() or machine
    quota = min(_quotas(), default=len(machine))
    if allowed == machine and quota >= len(machine):
        return None
    return min(len({_core_of(processor) for processor in allowed}), quota)


def usable_threads() -> int:
    """For work that would otherwise take a thread for each of the machine's processors."""
    return thread_limit() or os.cpu_count() or 1


def _affinity() -> set[int] | None:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    if sys.platform == "win32" and (os.cpu_count() or 1) <= 64:  # beyond that, a mask covers only one group
        import psutil

        return set(psutil.Process().cpu_affinity() or ())
    return None


def _core_of(processor: int) -> str:
    """A name that the hardware threads of one physical core share."""
    return _read(_PROCESSORS / f"cpu{processor}/topology/thread_siblings_list") or str(processor)


def _quotas() -> Iterator[int]:
    """The CPU quotas of the process's cgroup and of each one above it, in processors, rounded up."""
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers:  # version 2
            root = _CGROUPS
            names = ["cpu.max"]
        elif "cpu" in controllers.split(","):
            root = _CGROUPS / "cpu"
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(own.lstrip("/"))
        for each in (group, *group.parents):  # a container sees its own group as the root
            words = [word for name in names for word in _read(root / each / name).split()]
            if len(words) == 2 and all(word.isdigit() for word in words):  # an unlimited quota reads "max" or -1
                quota, period = map(int, words)
                yield math.ceil(quota / period)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
