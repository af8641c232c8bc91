"""Tiny Phi-3s as the real builders of 2024 and 2025 export them, kept between runs."""

import subprocess
from pathlib import Path

from scripts import environments
from scripts.exports import made_once
from tests.support.tiny import byte_level_tokenizer

PROVIDERS = {"0.2.0rc4": ["cpu"], "0.3.0": ["cpu", "cuda", "dml"], "0.4.0": ["cpu", "cuda", "dml"], "0.7.1": ["dml"]}
_SCRIPT = Path(__file__).parent.parent / "reference" / "outside_early_builders.py"


def _run(task, folder, *arguments):
    command = [environments.early_builders(), _SCRIPT, task, folder, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]


def checkpoints():
    """Has a folder for each model, and its `-tokens.npy` and `-logits.npy` from transformers."""

    def make(folder):
        byte_level_tokenizer().save(str(folder / "tokenizer.json"))
        _run("checkpoints", folder)

    return made_once("early-checkpoints", _SCRIPT, make)


def exports(version):
    """Has a folder for each `provider-model-precision`."""

    def make(folder):
        _run("exports", folder, checkpoints(), environments.early_builder(version), version, *PROVIDERS[version])

    return made_once(f"early-{version}", _SCRIPT, make)
