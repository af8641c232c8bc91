"""What transformers and optimum make for the layout tests, kept between runs."""

import subprocess
from pathlib import Path

from scripts.environments import optimum
from scripts.exports import made_once
from tests.support.tiny import byte_level_tokenizer

_SCRIPT = Path(__file__).parent.parent / "reference" / "outside_layouts.py"


def made_outside(task):
    def make(folder):
        done = subprocess.run([optimum(), _SCRIPT, task, folder], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-4000:]
        for config in folder.glob("*/config.json"):
            byte_level_tokenizer().save(str(config.with_name("tokenizer.json")))

    return made_once(f"layouts-{task}", _SCRIPT, make)
