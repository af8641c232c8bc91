"""The number of threads, by the kinds of cores, the affinity mask and the CPU quota."""

import os
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort
import psutil
import pytest

import genloop
from genloop.runtime import cores
from tests.support.helpers import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="masks and cgroups as Linux has them")

TASKS = Path("/proc/self/task")
MASKED = """
import os, sys
mask = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, mask)
import genloop, onnxruntime

genloop.load(sys.argv[1], device="cpu", threads=1)
before = set(os.listdir("/proc/self/task"))
options = onnxruntime.SessionOptions()
options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
models = []
for settings in ({}, {"session_options": options}, {"threads": 3}):
    models.append(genloop.load(sys.argv[1], device="cpu", **settings))
    models[-1].sequence([5, 6]).generate(max_tokens=2)
    tasks = set(os.listdir("/proc/self/task"))
    print(len(tasks - before), all(os.sched_getaffinity(int(task)) == mask for task in tasks))
print(options.intra_op_num_threads, options.inter_op_num_threads)
"""


def test_no_thread_leaves_the_mask(folder):
    assert python("-c", MASKED, folder).splitlines() == ["0 True", "0 True", "0 True", "0 0"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """8 cores with 2 hardware threads each."""

    def build(mask=range(16), cgroups="0::/", files=()):
        siblings = {f"system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}\n" for n in range(16)}
        for name, text in {"own": cgroups, **siblings, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "cpu_count", lambda: 16)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(mask))
        monkeypatch.setattr(cores, "_DEVICES", tmp_path)
        monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(cores, "_CGROUPS", tmp_path / "fs")

    return build


def version_1(quota):
    files = {"fs/cpu/cpu.cfs_quota_us": f"{quota}\n", "fs/cpu/cpu.cfs_period_us": "100000\n"}
    return {"cgroups": "4:memory:/a\n3:cpu,cpuacct:/docker/abc\n", "files": files}


def capacities(*of_cores):
    return {f"system/cpu/cpu{n}/cpu_capacity": f"{of_cores[n % 8]}\n" for n in range(16)}


HYBRID = {"cpu_atom/cpus": "2-6,10-14\n", "cpu_lowpower/cpus": "7,15\n"}


@pytest.mark.parametrize(
    ("settings", "default", "most"),
    [
        ({}, 8, 16),
        ({"files": {"fs/cpu.max": "max 100000\n"}}, 8, 16),
        (version_1(-1), 8, 16),
        ({"mask": [0, 1, 2]}, 3, 3),
        ({"mask": [0, 1, 8, 9]}, 2, 4),
        ({"files": {"fs/cpu.max": "50000 100000\n"}}, 1, 1),
        ({"files": {"fs/cpu.max": "250000 100000\n"}}, 3, 3),
        ({"files": {"fs/cpu.max": "1200000 100000\n"}}, 8, 12),
        (
            {"cgroups": "0::/a/b", "files": {"fs/a/cpu.max": "2 1", "fs/a/b/cpu.max": "4 1", "fs/c/cpu.max": "1 1"}},
            2,
            2,
        ),
        (version_1(400000), 4, 4),
        (version_1(400000) | {"mask": [3]}, 1, 1),
        ({"files": HYBRID}, 2, 16),
        ({"files": HYBRID, "mask": [1, 2, 3]}, 1, 3),
        ({"files": HYBRID, "mask": [2, 3, 7]}, 3, 3),
        ({"files": capacities(1024, 870, 870, 870, 410, 410, 410, 410)}, 4, 16),
        ({"files": capacities(1024, 1024, 410, 410, 410, 410, 410, 410), "mask": [2, 3, 4]}, 3, 3),
    ],
)
def test_on_linux(machine, settings, default, most):
    machine(**settings)
    assert (cores.default_threads(), cores.most_threads()) == (default, most)


def test_a_quota_sets_the_default_and_the_most(machine, folder):
    machine(**version_1(300000))
    few, many = ort.SessionOptions(), ort.SessionOptions()
    few.intra_op_num_threads, many.intra_op_num_threads = 2, 16
    cases = [({}, 3), ({"threads": 1}, 1), ({"threads": 16}, 3)]
    for settings, threads in [*cases, ({"session_options": few}, 2), ({"session_options": many}, 3)]:
        genloop.load(folder, device="cpu", threads=1)  # whatever else a first load starts
        before = set(TASKS.iterdir())
        model = genloop.load(folder, device="cpu", **settings)
        assert len(set(TASKS.iterdir()) - before) == threads - 1, model


def counts(monkeypatch, processors):
    monkeypatch.setattr(cores, "_allowed_processors", lambda: processors)
    monkeypatch.setattr(cores, "_quotas", list)
    return cores.default_threads(), cores.most_threads()


TWO_AND_FOUR = [(0, 0, 1), (0, 0, 1), (0, 2, 1), (0, 2, 1), *((0, core, 0) for core in range(4, 8))]


@pytest.mark.parametrize(
    ("sets", "mask", "wanted"),
    [
        (TWO_AND_FOUR, range(8), (2, 8)),
        (TWO_AND_FOUR, [0, 1, 4], (1, 3)),
        (TWO_AND_FOUR, [5, 6, 7], (3, 3)),
        ([(0, n // 2 * 2, 0) for n in range(8)], range(8), (4, 8)),
        ([(n // 64, n % 64, 0) for n in range(128)], range(64), (128, 128)),
    ],
)
def test_on_a_stand_in_for_windows(sets, mask, wanted, monkeypatch):
    """Each of `sets` is a processor's group, core and efficiency class."""
    records = b"".join(
        struct.pack("<IIIHBBBBBBIQ", 32, 0, 256 + n, group, n % 64, core, 9, 9, rank, 0, 0, 0)
        for n, (group, core, rank) in enumerate(sets)
    )

    def information(buffer, length, needed, process, flags):
        needed.contents.value = len(records)
        if length >= len(records):
            buffer.raw = records
        return length >= len(records)

    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda process: list(mask))
    assert counts(monkeypatch, cores._on_windows(SimpleNamespace(GetSystemCpuSetInformation=information))) == wanted


@pytest.mark.parametrize(
    ("flags", "rate", "wanted"), [(0, 0, []), (0x5, 2000, [4]), (0x11, 5000 << 16 | 100, [8]), (0x3, 5, [])]
)
def test_a_jobs_cpu_rate_on_a_stand_in_for_windows(flags, rate, wanted, monkeypatch):
    def query(job, kind, buffer, length, returned):
        buffer.raw = struct.pack("<II", flags, rate)
        return True

    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    assert list(cores._job_quotas(SimpleNamespace(QueryInformationJobObject=query))) == wanted


@pytest.mark.parametrize(
    ("levels", "wanted"),
    [
        ([("Performance", 6), ("Efficiency", 2)], (6, 8)),
        ([("Super", 6), ("Performance", 12)], (18, 18)),
        ([], (4, 8)),
    ],
)
def test_on_a_stand_in_for_macos(levels, wanted, monkeypatch):
    values = {"hw.physicalcpu": 4, "hw.logicalcpu": 8} | ({"hw.nperflevels": len(levels)} if levels else {})
    for n, (name, count) in enumerate(levels):
        values |= {f"hw.perflevel{n}.{key}": count for key in ("physicalcpu", "logicalcpu")}
        values[f"hw.perflevel{n}.name"] = name

    def sysctlbyname(name, buffer, size, new, new_size):
        value = values.get(name.decode())
        if value is None:
            return -1
        data = value.encode() + b"\0" if isinstance(value, str) else struct.pack("<i", value)
        buffer.raw, size.contents.value = data, len(data)
        return 0

    assert counts(monkeypatch, cores._on_macos(SimpleNamespace(sysctlbyname=sysctlbyname))) == wanted
