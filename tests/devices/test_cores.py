"""The default number of threads, under an affinity mask or a CPU quota."""

import os
import sys
from pathlib import Path

import onnxruntime as ort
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
    assert python("-c", MASKED, folder).splitlines() == ["0 True", "0 True", "2 True", "0 0"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """8 cores with 2 hardware threads each."""

    def build(mask=range(16), cgroups="0::/", files=()):
        siblings = {f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}\n" for n in range(16)}
        for name, text in {"own": cgroups, **siblings, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "cpu_count", lambda: 16)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(mask))
        monkeypatch.setattr(cores, "_PROCESSORS", tmp_path / "cpu")
        monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
        monkeypatch.setattr(cores, "_CGROUPS", tmp_path / "fs")

    return build


def version_1(quota):
    files = {"fs/cpu/cpu.cfs_quota_us": f"{quota}\n", "fs/cpu/cpu.cfs_period_us": "100000\n"}
    return {"cgroups": "4:memory:/a\n3:cpu,cpuacct:/docker/abc\n", "files": files}


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, None),
        ({"files": {"fs/cpu.max": "max 100000\n"}}, None),
        (version_1(-1), None),
        ({"mask": [0, 1, 2]}, 3),
        ({"mask": [0, 1, 8, 9]}, 2),
        ({"files": {"fs/cpu.max": "50000 100000\n"}}, 1),
        ({"files": {"fs/cpu.max": "250000 100000\n"}}, 3),
        ({"files": {"fs/cpu.max": "1200000 100000\n"}}, 8),
        ({"cgroups": "0::/a/b\n", "files": {"fs/a/cpu.max": "2 1", "fs/a/b/cpu.max": "4 1", "fs/c/cpu.max": "1 1"}}, 2),
        (version_1(400000), 4),
        (version_1(400000) | {"mask": [3]}, 1),
    ],
)
def test_the_limit(machine, settings, limit):
    machine(**settings)
    assert cores.thread_limit() == limit
    assert cores.usable_threads() == (limit or 16)


def test_a_quota_sets_only_the_default(machine, folder):
    machine(**version_1(300000))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    for settings, threads in [({}, 3), ({"threads": 1}, 1), ({"session_options": options}, 2)]:
        genloop.load(folder, device="cpu", threads=1)  # whatever else a first load starts
        before = set(TASKS.iterdir())
        model = genloop.load(folder, device="cpu", **settings)
        assert len(set(TASKS.iterdir()) - before) == threads - 1, model
