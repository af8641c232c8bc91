"""Choosing among the builds of the kernels, and checking one that has never run on hardware."""

import ctypes
import functools
import platform
import shutil
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import genloop
from genloop import kernel_check
from genloop.runtime import compiler
from genloop.runtime import library as libraries
from tests.support.helpers import some_tokens

AVX2 = {"AVX2", "FMA3", "F16C"}
AVX512 = AVX2 | {"AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"}


@pytest.mark.parametrize(
    ("architecture", "features", "has_vnni", "wanted"),
    [
        ("x86_64", AVX512, True, ["avx512", "avxvnni", "avx2"]),
        ("x86_64", AVX512, False, ["avx512", "avx2"]),
        ("x86_64", AVX512 - {"AVX512VNNI"}, False, ["avx2"]),
        ("x86_64", AVX2, True, ["avxvnni", "avx2"]),
        ("x86_64", AVX2 - {"F16C"}, True, []),
        ("aarch64", {"ASIMD", "ASIMDDP"}, False, ["neon"]),
        ("aarch64", {"ASIMD"}, False, []),
        ("armv7l", {"ASIMD", "ASIMDDP"}, False, []),
    ],
)
def test_a_build_needs_all_its_instructions(architecture, features, has_vnni, wanted, monkeypatch):
    monkeypatch.setattr(compiler, "architecture", lambda: architecture)
    monkeypatch.setattr(libraries, "processor_features", lambda: features)
    monkeypatch.setattr(libraries, "_has_vnni", lambda: has_vnni)
    assert libraries.instruction_sets() == [*wanted, "portable"]


@pytest.mark.parametrize(
    ("system", "python", "windows_has", "has_neon"),
    [
        ("darwin", "macosx-11.0-universal2", [], True),
        ("win32", "win-arm64", [43], True),
        ("win32", "win-arm64", [], False),
        ("win32", "win-amd64", [43], False),
    ],
)
def test_sdot_on_stand_ins_for_macos_and_windows(system, python, windows_has, has_neon, monkeypatch):
    kernel32 = SimpleNamespace(IsProcessorFeaturePresent=windows_has.__contains__)
    with monkeypatch.context() as patch:
        patch.setattr("numpy._core._multiarray_umath.__cpu_features__", {"ASIMD": True, "ASIMDDP": False})
        patch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
        patch.setattr(platform, "machine", lambda: "ARM64" if system == "win32" else "arm64")
        patch.setattr(sysconfig, "get_platform", lambda: python)
        patch.setattr(sys, "platform", system)
        found = libraries.instruction_sets()
    assert found == ["neon"] * has_neon + ["portable"]


@pytest.mark.skipif(
    sys.platform != "linux" or "avx2" not in libraries.instruction_sets(), reason="needs Linux and AVX2"
)
def test_avx_vnni_is_found_where_linux_finds_it():
    assert libraries._has_vnni() == ("avx_vnni" in Path("/proc/cpuinfo").read_text().split())


@pytest.mark.parametrize("precision", ["int4", "int8"])
def test_avx_vnni_gives_the_bits_of_avx2(precision, checkpoint, with_vnni, monkeypatch):
    logits = []
    for name in ("avx2", "avxvnni"):
        monkeypatch.setenv("GENLOOP_ISA", name)
        model = genloop.load(checkpoint, device="cpu", precision=precision)
        assert model.instruction_set == name
        logits.append(model.sequence(some_tokens(40)).logits(last=40))
    np.testing.assert_array_equal(*logits)


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Calling it forgets all that a process knows of the checks. The disk cache starts empty."""
    remembered = kernel_check._remembered_fault.__wrapped__

    def start():
        monkeypatch.setattr(libraries, "_faults", {})
        monkeypatch.setattr(kernel_check, "_remembered_fault", functools.cache(remembered))

    monkeypatch.setenv("GENLOOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("GENLOOP_ISA", raising=False)
    start()
    return start


@pytest.fixture
def trials(monkeypatch):
    """The builds that have been tried."""
    tried, fault = [], kernel_check._fault
    monkeypatch.setattr(kernel_check, "_fault", lambda *given: tried.append(given[0].instruction_set) or fault(*given))
    return tried


def test_an_untried_build_is_checked_once(folder, with_vnni, new_process, trials, monkeypatch, capfd):
    monkeypatch.setattr(libraries, "processor_features", lambda: AVX2)
    assert genloop.load(folder, device="cpu", kernels="stock").kernels == "stock"
    assert trials == []
    for _ in range(2):
        assert genloop.load(folder, device="cpu").instruction_set == "avxvnni"
        assert trials == ["avxvnni"]
        new_process()
    assert capfd.readouterr() == ("", "")


# Each is a fault in a copy of the sources: the file, the text, its replacement, and what the check must report.
FAULTS = {
    "a dot": ("vector_avxvnni.h", "return -8 * sum;", "return -7 * sum;", "an int4 product in blocks of 16 is off"),
    "the cache": ("rotary.c", "a->cos + position * pairs", "a->cos", "the logits of an fp32 model are off"),
}


@pytest.fixture(scope="module", params=FAULTS)
def wrong_build(request, tmp_path_factory):
    name, right, wrong, report = FAULTS[request.param]
    sources = shutil.copytree(libraries.SOURCES, tmp_path_factory.mktemp("wrong") / "cpu")
    text = (sources / name).read_text("utf-8")
    assert right in text
    (sources / name).write_text(text.replace(right, wrong), "utf-8")
    return sources, report


def test_a_wrong_build_gives_way(wrong_build, folder, with_vnni, new_process, trials, monkeypatch, caplog):
    sources, report = wrong_build
    wrong = libraries.Library(compiler.compile_library(sources, "avxvnni", sources.parent), "avxvnni", 8)
    open_right = libraries._open
    monkeypatch.setattr(libraries, "_open", lambda name: wrong if name == "avxvnni" else open_right(name))
    monkeypatch.setattr(libraries, "processor_features", lambda: AVX2)
    assert genloop.load(folder, device="cpu").instruction_set == "avx2"
    assert f"The avxvnni kernels compute wrongly on this processor ({report}" in caplog.text

    new_process()
    monkeypatch.setenv("GENLOOP_ISA", "avxvnni")  # now there is no other
    assert genloop.load(folder, device="cpu").kernels == "stock"
    with pytest.raises(genloop.DeviceError, match="compute wrongly.*delete .*checks.*kernels='stock'"):
        genloop.load(folder, kernels="native")
    assert trials == ["avxvnni"]


def test_windows_does_not_fall_back_on_gcc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("CC", raising=False)
        patch.setattr(compiler.importlib.util, "find_spec", lambda name: None)
        patch.setattr(compiler.shutil, "which", {"gcc": "gcc"}.get)
        patch.setattr(compiler.sys, "platform", "linux")
        assert compiler.find_compiler() == ["gcc"]
        patch.setattr(compiler.sys, "platform", "win32")
        with pytest.raises(compiler.CompileError, match="ziglang"):
            compiler.find_compiler()
