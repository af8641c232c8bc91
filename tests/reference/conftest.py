import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from genloop import convert
from genloop.loading.hub import Repository
from scripts.environments import reference
from tests.support.helpers import SMOL


@pytest.fixture
def record_property(record_property):
    """pytest-xdist cannot send NumPy's numbers."""
    return lambda name, value: record_property(name, np.asarray(value).tolist())


@pytest.fixture(scope="session")
def outside(tmp_path_factory):
    """Calls a function of outside.py in the environment that has transformers and onnxruntime-genai."""

    def call(task, folder, argument, script="outside.py", python=reference):
        result = tmp_path_factory.mktemp("outside") / "result.npy"
        command = [python(), Path(__file__).with_name(script), task, folder, result]
        done = subprocess.run(command, input=json.dumps(argument), capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        array = np.load(result)
        result.unlink()
        return array

    return call


@pytest.fixture(scope="session")
def smol_checkpoint():
    return Repository(SMOL).download_checkpoint()


@pytest.fixture(scope="session", params=["int8", "int4"])
def smol_quantized(request, tmp_path_factory):
    """The folder of each quantized conversion."""
    return convert(SMOL, tmp_path_factory.mktemp(request.param), precision=request.param)
