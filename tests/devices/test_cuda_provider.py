"""Each graph of the converter, after the graph passes, on onnxruntime's real CUDA provider over empty libraries.

The provider places each node by its own table of kernels. A node without one would run on the CPU, between two copies.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import onnxruntime as ort
import pytest

from genloop.converter.architectures import ARCHITECTURES
from genloop.converter.forms import _FLOATS
from genloop.converter.layers import _ACTIVATIONS
from genloop.manifest import TOKEN_COUNTS
from genloop.runtime.installing import EXTRAS
from tests.support.architectures import PIPELINES, TEXT, write_architecture
from tests.support.cuda_libraries import write_libraries
from tests.support.helpers import ROOT, python

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc") or not getattr(ort, "cuda_version", None),
    reason="needs Linux, gcc and onnxruntime-gpu",
)

CAPTURE = {"provider_options": {"enable_cuda_graph": 1}}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    home = tmp_path_factory.mktemp("sources")
    sources = {name: write_architecture(home / name, name) for name in (*TEXT, *PIPELINES)}
    sources["siglip"] = write_architecture(
        home / "siglip", "llava", vision_config={"model_type": "siglip_vision_model"}
    )
    found = [(f"{name} {p}", path, {"precision": p}) for name, path in sources.items() for p in _FLOATS["cuda"]]
    for function, name in {function: name for name, function in _ACTIVATIONS.items()}.items():
        path = write_architecture(home / name, "gpt2", activation_function=name)
        found += [(f"{function} {precision}", path, {"precision": precision}) for precision in ("fp16", "bf16")]
    found += [(f"{name} captured", sources[name], CAPTURE) for name in ("llama", "mistral", "gemma3_text")]
    return [*found, ("own kernels", sources["llama"], {"provider_options": {"sdpa_kernel": 16}})]


@pytest.fixture(scope="module", params=["installed", pytest.param("cuda12", marks=pytest.mark.reference)])
def result(request, jobs, tmp_path_factory):
    site = Path(ort.__file__).parents[1]
    paths = [ROOT]
    if request.param == "cuda12":
        from scripts import environments

        folder = environments.OUTSIDE / "cuda12-wheel"
        environments.ensure(folder, [["--no-deps", EXTRAS["cuda12"][-1]]])
        paths.append(site := next(folder.glob("lib/*/site-packages")))
    libraries = write_libraries(site / "onnxruntime", tmp_path_factory.mktemp("libraries"))
    environment = os.environ | {"LD_LIBRARY_PATH": str(libraries), "PYTHONPATH": os.pathsep.join(map(str, paths))}
    printed = python("-m", "tests.support.cuda_provider", input=json.dumps(jobs, default=str), env=environment)
    found = json.loads(printed)
    assert found["onnxruntime"].startswith("1.26." if request.param == "cuda12" else ort.__version__)
    return found


def test_every_architecture_is_tried():
    assert set(ARCHITECTURES) <= {*TEXT, *PIPELINES}


def test_no_node_is_left_to_the_cpu(result, jobs):
    assert len(result["reports"]) == len(jobs)
    assert {name: report["on the CPU"] for name, report in result["reports"].items() if report["on the CPU"]} == {}


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3_text"])
def test_steps_are_captured_with_or_without_a_window(result, name):
    report = result["reports"][f"{name} captured"]
    assert (report["route"], report["replays"] > 0) == ("CAPTURED", True)


def test_attention_avoids_cudnn_unless_it_is_asked_for(result):
    assert [result["reports"][name]["options"]["sdpa_kernel"] for name in ("llama fp16", "own kernels")] == ["19", "16"]


def test_token_counts_are_given_only_to_a_release_that_takes_them(result):
    assert (TOKEN_COUNTS in result["reports"]["llama fp16"]["inputs"]) == (
        not result["onnxruntime"].startswith("1.26.")
    )
