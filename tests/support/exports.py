"""What transformers and optimum make for the layout tests, kept between runs."""

import subprocess
from pathlib import Path

from scripts.environments import optimum
from scripts.exports import made_once

_SCRIPT = Path(__file__).parent.parent / "reference" / "outside_layouts.py"


def made_outside(task):
    def make(folder):
        done = subprocess.run([optimum(), _SCRIPT, task, folder], capture_output=True, text=True, errors="replace")
        assert done.returncode == 0, done.stderr[-4000:]

    return made_once(f"layouts-{task}", _SCRIPT, make)
