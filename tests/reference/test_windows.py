"""Real exports of models with a sliding window, against transformers far past that window."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import genloop
from scripts.environments import reference
from scripts.exports import made_once
from tests.reference.test_layouts import walk
from tests.support.helpers import assert_close, copy_of
from tests.support.tiny import byte_level_tokenizer

pytestmark = pytest.mark.reference

_SCRIPT = Path(__file__).with_name("outside_windows.py")


@pytest.fixture(scope="module")
def exports():
    def make(folder):
        byte_level_tokenizer().save(str(folder / "tokenizer.json"))
        command = [reference(), _SCRIPT, folder]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-4000:]

    return made_once("windows", _SCRIPT, make)


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.parametrize("exporter", ["genai", "mobius-cpu", "mobius-default"])
@pytest.mark.parametrize("name", ["mistral", "phi3", "qwen2"])
def test_the_window_is_that_of_transformers(exports, tmp_path, name, exporter, kernels):
    folder = copy_of(exports / f"{exporter}-{name}", tmp_path)
    if exporter != "genai":  # mobius notes the window nowhere
        shutil.copy(exports / name / "config.json", folder)
    model = genloop.load(folder, device="cpu", kernels=kernels)
    want = np.load(exports / f"{name}.npz")
    assert model.context_length == 128
    walk(model, want["tokens"], want["logits"])
    assert_close(model.sequence(want["tokens"]).logits(last=60), want["logits"])
