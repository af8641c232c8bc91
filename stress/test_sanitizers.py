"""The C kernels under AddressSanitizer and UndefinedBehaviorSanitizer. Needs Linux and gcc."""

import os
import shutil
import subprocess
import sys

import pytest

from genloop.loading.native.library import SOURCES, instruction_sets
from genloop.runtime.compiler import compile_library
from tests.support.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")

COMPILER = ["gcc", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_the_kernels(instruction_set, tmp_path):
    built = compile_library(SOURCES, instruction_set, tmp_path, COMPILER)
    # The C++ library must be there when the sanitizer starts, or onnxruntime's first exception ends the process.
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python never frees everything
        "SANITIZED_KERNELS": str(tmp_path),
        "GENLOOP_ISA": instruction_set,
        "GENLOOP_STRESS_SCALE": "0.1",
    }
    tests = [
        "tests/kernels",
        "stress/test_machine.py",
        "-k",
        f"{instruction_set} or same_bits or (test_cpu and native)",
    ]
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-p", "stress.sanitized", *tests]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:6000]
    assert f"kernels in use: {[str(built)]}" in done.stdout
    print(done.stdout.splitlines()[-1])
