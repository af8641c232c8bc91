"""How many threads this process should use. Left alone, onnxruntime pins a thread to each of the machine's cores."""

import ctypes
import math
import os
import struct
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

_DEVICES = Path("/sys/devices")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# Of Windows's SYSTEM_CPU_SET_INFORMATION: its size, type, group, processor, core and efficiency class.
_CPU_SET = struct.Struct("<II4xHBB2xB")
_JOB_CPU_RATE = 15  # JobObjectCpuRateControlInformation
_RATE_IS_CAPPED = 0x5  # JOB_OBJECT_CPU_RATE_CONTROL_ENABLE and _HARD_CAP
_RATE_HAS_RANGE = 0x11  # JOB_OBJECT_CPU_RATE_CONTROL_ENABLE and _MIN_MAX_RATE


class Processor(NamedTuple):
    """A hardware thread."""

    core: str  # a name that those of one physical core share
    is_fast: bool  # it is not an efficiency core


def default_threads() -> int:
    """One for each performance core that the process may use, or for each core if it may use none of those."""
    processors = _allowed_processors()
    fast = [processor for processor in processors if processor.is_fast]
    return min([len({processor.core for processor in fast or processors}), *_quotas()])


def most_threads() -> int:
    """As many as can run at once. Any more would only hold the others up."""
    return min([len(_allowed_processors()), *_quotas()])


def _allowed_processors() -> list[Processor]:
    if sys.platform == "linux":
        found = _on_linux(os.sched_getaffinity(0))
    elif sys.platform == "win32":
        found = _on_windows(ctypes.windll.kernel32)
    elif sys.platform == "darwin":
        found = _on_macos(ctypes.CDLL(None))
    else:
        found = []
    return found or [Processor(str(number), True) for number in range(os.cpu_count() or 1)]


def _on_linux(allowed: set[int]) -> list[Processor]:
    """Intel's efficiency cores are listed. On Arm, they are those with at most 60% of the largest capacity."""
    efficient = _numbers(_read(_DEVICES / "cpu_atom/cpus")) | _numbers(_read(_DEVICES / "cpu_lowpower/cpus"))
    folders = {number: _DEVICES / f"system/cpu/cpu{number}" for number in allowed}
    capacities = {number: int(_read(folder / "cpu_capacity") or 1) for number, folder in folders.items()}
    least = 0.6 * max(capacities.values())
    return [
        Processor(
            core=_read(folder / "topology/thread_siblings_list") or str(number),
            is_fast=number not in efficient and capacities[number] > least,
        )
        for number, folder in folders.items()
    ]


def _numbers(ranges: str) -> set[int]:
    """Of a list such as "0-3,8"."""
    ends = [part.split("-") for part in ranges.strip().split(",") if part]
    return {number for each in ends for number in range(int(each[0]), int(each[-1]) + 1)}


def _on_windows(kernel32: Any) -> list[Processor]:
    """If the cores are of several classes, those of the lowest are efficiency cores."""
    import psutil

    size = ctypes.c_uint32()
    kernel32.GetSystemCpuSetInformation(None, 0, ctypes.pointer(size), None, 0)
    buffer = ctypes.create_string_buffer(size.value)
    if not kernel32.GetSystemCpuSetInformation(buffer, size.value, ctypes.pointer(size), None, 0):
        return []
    found = {}  # the core and its class, by group and number
    offset = 0
    while offset < size.value:
        length, kind, group, number, core, rank = _CPU_SET.unpack_from(buffer, offset)
        if kind == 0:
            found[group, number] = f"{group}/{core}", rank
        offset += length
    lowest = min((rank for _, rank in found.values()), default=0)
    if not any(group for group, _ in found):  # a mask covers only one group
        mask = psutil.Process().cpu_affinity() or ()
        found = {place: each for place, each in found.items() if place[1] in mask}
    return [Processor(core, rank > lowest) for core, rank in found.values()]


def _on_macos(libc: Any) -> list[Processor]:
    """A process may use every core. Those of one kind form a level, from macOS 12 on."""

    def sysctl(name: str) -> bytes:
        value = ctypes.create_string_buffer(64)
        size = ctypes.c_size_t(len(value))
        has_failed = libc.sysctlbyname(name.encode(), value, ctypes.pointer(size), None, ctypes.c_size_t(0))
        return b"" if has_failed else value.raw[: size.value]

    def number(name: str) -> int:
        return int.from_bytes(sysctl(name), "little")

    found = []
    for level in [f"hw.perflevel{index}" for index in range(number("hw.nperflevels"))] or ["hw"]:
        cores = number(f"{level}.physicalcpu") or 1
        is_fast = not sysctl(f"{level}.name").startswith(b"Efficiency")
        found += [Processor(f"{level}/{index % cores}", is_fast) for index in range(number(f"{level}.logicalcpu"))]
    return found


def _quotas() -> Iterator[int]:
    """The limits on the process's CPU time, in processors, rounded up."""
    if sys.platform == "win32":
        yield from _job_quotas(ctypes.windll.kernel32)
    else:
        yield from _cgroup_quotas()


def _job_quotas(kernel32: Any) -> Iterator[int]:
    """That of the process's job, such as a container."""
    buffer = ctypes.create_string_buffer(8)
    if kernel32.QueryInformationJobObject(None, _JOB_CPU_RATE, buffer, len(buffer), None):
        flags, rate = struct.unpack("<II", buffer.raw)  # the rate is in ten-thousandths of the machine
        if flags & _RATE_HAS_RANGE == _RATE_HAS_RANGE:
            rate >>= 16
        elif flags & _RATE_IS_CAPPED != _RATE_IS_CAPPED:
            return
        yield max(1, math.ceil(rate * (os.cpu_count() or 1) / 10_000))


def _cgroup_quotas() -> Iterator[int]:
    """Those of the process's cgroup and of each one above it."""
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
