"""On a real local Ray."""

import functools
import json
import os
import subprocess
import sys
import time

import psutil
import pytest

import genloop
from genloop.batch.ray import _gpu_share, answers_on_ray
from genloop.batch.reading import Row
from genloop.cli.main import main
from genloop.loader import warn_once
from tests.support.cuda_libraries import write_nvml
from tests.support.helpers import ROOT

pytestmark = pytest.mark.ray


def actors_of(process):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            if "_GenerateRows" in "".join(child.cmdline()[:1]):
                found.append(child)
        except psutil.Error:
            continue
    return found


def test_two_actors_of_which_one_is_killed(folder, tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "ray.jsonl"
    lines = [json.dumps({"prompt": f"row {index}", "meta": [index, "a"]}) for index in range(3000)]
    source.write_text("\n".join([*lines[:70], "oops", *lines[70:]]))
    options = ["--max-tokens=8", "--seed=3", "--device=cpu", "--precision=fp32"]
    assert main(["batch", str(folder), str(source), str(tmp_path / "local.jsonl"), *options]) == 1  # for "oops"

    command = [sys.executable, "-m", "genloop", "batch", folder, source, out, *options, "--ray", "--actors=2"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size and len(actors_of(process)) == 2):
            time.sleep(0.05)
        actors_of(process)[0].kill()
        assert out.read_bytes().count(b"\n") < 2500
        assert process.communicate(timeout=300)[0] == b""
    assert process.returncode == 1
    assert out.read_bytes() == (tmp_path / "local.jsonl").read_bytes()


def test_map_batches_does_not_depend_on_the_split(folder, model):
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    from genloop.batch.ray import Generate

    rows = [{"id": index, "prompt": f"row {index}", "top_p": 9.0 if index == 5 else None} for index in range(24)]
    options = {"max_tokens": 6, "seed": 1, "load_options": {"threads": 1, "device": "cpu"}}
    ray.init("local", num_cpus=3, include_dashboard=False)
    try:
        answered = ray.data.from_items(rows, override_num_blocks=4).map_batches(
            Generate,
            batch_size=5,
            fn_constructor_args=[str(folder)],
            fn_constructor_kwargs=options,
            compute=ray.data.ActorPoolStrategy(size=2),
        )
        got = sorted(answered.take_all(), key=lambda row: row["id"])
    finally:
        ray.shutdown()
    want = model.generate([model.prepare(row["prompt"]) for row in rows], max_tokens=6, sampler=genloop.Sampler(seed=1))
    assert [row["text"] for row in got] == ["" if index == 5 else result.text for index, result in enumerate(want)]
    assert [row["id"] for row in got if row["error"]] == [5]


@pytest.mark.parametrize(
    ("options", "gpus", "actors", "share"),
    [
        ({}, 2, 2, 1),
        ({"device": "auto"}, 4, 1, 1),
        ({"device": "auto"}, 2, 5, 0.3333),
        ({"device": "auto"}, 0, 2, 0),
        ({"device": "auto", "kernels": "native"}, 2, 2, 0),
        ({"device": "cpu"}, 2, 2, 0),
        ({"device": "CUDA:0"}, 1, 2, 0.5),
        ({"device": "cuda"}, 0, 2, 1),
    ],
)
def test_an_actors_share_of_a_gpu(options, gpus, actors, share):
    assert _gpu_share(options, gpus, actors, is_local=False) == share


@pytest.mark.parametrize(("device", "gpus", "message"), [("cuda:1", 2, "CUDA_VISIBLE_DEVICES"), ("cuda", 0, "no GPU")])
def test_a_gpu_that_no_actor_could_have(device, gpus, message):
    with pytest.raises(genloop.DeviceError, match=message):
        _gpu_share({"device": device}, gpus, 1, is_local=True)


def test_auto_gives_actors_the_gpu_and_reports_that_they_cannot_use_it(folder, tmp_path, monkeypatch, caplog):
    """Only the actors find the stand-in for the driver, and only if Ray does not hide the GPU from them."""
    import ray

    write_nvml(tmp_path, 11080, (8, 6))
    variables = {"LD_LIBRARY_PATH": str(tmp_path), "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1"}
    monkeypatch.setattr(ray, "init", functools.partial(ray.init, num_gpus=1, runtime_env={"env_vars": variables}))
    warn_once.cache_clear()
    rows = [Row(index, index, {"prompt": f"row {index}"}) for index in range(130)]
    answers = [answer for _, answer in answers_on_ray(rows, "local", 2, str(folder), max_tokens=2)]
    assert ["text" in answer for answer in answers] == [True] * 130
    [warning] = [record.getMessage() for record in caplog.records if record.name == "genloop"]
    assert warning.startswith("Not using cuda: The NVIDIA driver runs only CUDA 11")
