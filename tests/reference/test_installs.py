"""A wheel that is built with no system compiler, on the oldest onnxruntime that is supported."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import genloop
from scripts import environments
from tests.support.helpers import ROOT, assert_close, some_tokens

pytestmark = pytest.mark.reference

OLDEST = ["onnxruntime==1.24.*", "tokenizers<1", "onnx-ir", "ml_dtypes", "safetensors", "filelock"]
SCRIPT = """
import json, sys, onnxruntime, genloop
results = {"where": genloop.__file__, "onnxruntime": onnxruntime.__version__}
for name, source, options in json.load(sys.stdin):
    model = genloop.load(source, device="cpu", **options)
    members = [model.sequence(tokens) for tokens in TOKENS]
    model.logits(members)
    for member in members:
        member.append(7)
    results[name] = model.kernels, members[0].logits().tolist(), model.logits(members).tolist()
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    bare = os.environ | {"PATH": str(folder), "CC": "absent"}
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], env=bare, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_both_libraries_and_the_sources(installed):
    kernels = installed / "genloop" / "_kernels"
    assert sorted(path.name.split("_")[1] for path in kernels.glob("genloop_*")) == ["avx2", "avx512"]
    assert all(
        path.exists() for path in (kernels / "cpu/matmul.c", kernels / "cuda/sample.cu", kernels / "../py.typed")
    )


def test_onnxruntime_1_24(installed, checkpoint, plain, tmp_path):
    python, tokens = (
        environments.ensure(environments.OUTSIDE / "oldest", [OLDEST]),
        [some_tokens(n) for n in (5, 20, 300)],
    )
    jobs = [(kernels, str(checkpoint), {"precision": "fp32", "kernels": kernels}) for kernels in ("native", "stock")]
    jobs.append(("int4", str(checkpoint), {"precision": "int4"}))
    environment = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(installed), "GENLOOP_CACHE": str(tmp_path)}
    command = [python, "-c", SCRIPT.replace("TOKENS", repr(tokens))]
    done = subprocess.run(
        command, input=json.dumps(jobs), cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results["onnxruntime"].startswith("1.24.")
    assert results["where"].startswith(str(installed))

    want = np.stack([plain.logits([*each, 7])[-1] for each in tokens])
    for kernels in ("native", "stock"):
        assert results[kernels][0] == kernels
        assert_close(results[kernels][1], want[0])
        assert_close(results[kernels][2], want)
    here = genloop.load(checkpoint, device="cpu", precision="int4")
    assert results["int4"][0] == "native"
    np.testing.assert_array_equal(results["int4"][2], here.logits([here.sequence([*each, 7]) for each in tokens]))
