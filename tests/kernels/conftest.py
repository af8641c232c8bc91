import ctypes
import subprocess
import sys

import pytest

from genloop.runtime import compiler
from genloop.runtime import library as libraries
from tests.support.helpers import ROOT

REAL = libraries.instruction_sets()
EMULATES_VNNI = sys.platform == "linux" and "avx2" in REAL and "avxvnni" not in REAL


def pytest_itemcollected(item):
    """Integer attention takes minutes with a signal for each dot. test_builds.py has it in whole models."""
    cases = item.callspec.params if hasattr(item, "callspec") else {}
    is_emulated = EMULATES_VNNI and cases.get("library") == "avxvnni"
    if is_emulated and item.path.name == "test_attention.py" and cases.get("bits") in (8, 16):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def vnni_emulator(tmp_path_factory):
    path = tmp_path_factory.mktemp("vnni") / "emulator.so"
    source = ROOT / "tests/support/vnni_emulation.c"
    subprocess.run([*compiler.find_compiler(), "-O3", "-shared", "-fPIC", source, "-o", path], check=True)
    emulator = ctypes.CDLL(str(path))
    emulator.start_emulating()
    return emulator


@pytest.fixture
def with_vnni(request, monkeypatch):
    """The processor has AVX-VNNI, or seems to."""
    if EMULATES_VNNI:
        request.getfixturevalue("vnni_emulator")
        monkeypatch.setattr(libraries, "_has_vnni", lambda: True)
    elif "avxvnni" not in REAL:
        pytest.skip("needs AVX-VNNI, or AVX2 and Linux")


@pytest.fixture(params=REAL + ["avxvnni"] * EMULATES_VNNI)
def library(request, monkeypatch):
    """Each build of the kernels that can run here. The portable one has the AVX-512 build's layouts."""
    if request.param not in REAL:
        if request.path.name == "test_models.py" or "threads" in request.node.name:
            pytest.skip("too slow with a signal for each dot; test_builds.py has whole models")
        request.getfixturevalue("with_vnni")
    monkeypatch.setenv("GENLOOP_ISA", request.param)
    return libraries.choose_library("native")
