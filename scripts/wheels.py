"""Builds genloop's wheels with the native kernels, for x86-64 and Arm. Any system builds them all."""

import argparse
import os
import subprocess
import sys
import tomllib
from pathlib import Path

from environments import OUTSIDE, ROOT, ensure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist", help="where they go (default: dist)")
folder = parser.parse_args().folder.absolute()

requirements = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["build-system"]["requires"]
# Without the markers: ziglang compiles for these on any processor.
python = ensure(OUTSIDE / "build-tools", [[requirement.partition(";")[0] for requirement in requirements]])
for system in ("linux", "windows", "linux-arm", "macos-arm", "windows-arm"):
    command = [python, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    if subprocess.call(command, cwd=ROOT, env=os.environ | {"GENLOOP_WHEEL_FOR": system}):
        sys.exit(f"Could not build the wheel for {system}.")
