"""The C kernels under AddressSanitizer and UndefinedBehaviorSanitizer. Needs Linux and gcc."""

import os
import shutil
import subprocess
import sys

import pytest

from genloop.runtime.compiler import compile_library
from genloop.runtime.library import SOURCES, instruction_sets
from tests.support.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")

# These flags come last, to overrule -O3: instrumenting the unrolled tiles takes gcc many minutes.
COMPILER = ["sh", "-c", 'exec gcc "$@" -Og -fsanitize=address,undefined -fno-sanitize-recover=all', "gcc"]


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
        "GENLOOP_STRESS_SCALE": "0.125",
    }
    machines = [f"tests/stress/test_machine.py::{name}" for name in ("test_cpu", "test_the_same_bits")]
    tests = ["tests/kernels", *machines, "-k", f"{instruction_set} or (test_machine and not stock)"]
    command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-p", "tests.stress.sanitized", *tests]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:6000]
    assert str(built) in done.stdout.partition("kernels in use:")[2]  # the AVX2 build also looks for AVX-VNNI
    print(done.stdout.splitlines()[-1])
