"""Each way to install, with no system compiler; and the oldest onnxruntime that is supported."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions

import numpy as np
import pytest
import soundfile
from PIL import Image

import genloop
from genloop.runtime import compiler
from scripts import environments
from tests.support import parakeet
from tests.support.architectures import write_architecture
from tests.support.helpers import ROOT, assert_close, fresh_checkout, some_tokens, without_compilers
from tests.support.vision import picture

pytestmark = pytest.mark.reference

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
LINUX, WINDOWS = "manylinux_2_17_x86_64", "win_amd64"
ON_ARM = {  # the library's suffix, its first bytes, and what else it must hold
    "manylinux_2_17_aarch64": (".so", rb"\x7fELF.{14}\xb7\x00", b"GLIBC_2.17"),
    "macosx_11_0_arm64": (".so", rb"\xcf\xfa\xed\xfe\x0c\x00\x00\x01", b"\xfa\xde\x0c\xc0"),  # a code signature
    "win_arm64": (".dll", rb"MZ.{58,300}PE\x00\x00\x64\xaa", b"KERNEL32.dll"),
}
OLDEST = ["onnxruntime==1.24.*", "tokenizers<1", "onnx-ir", "ml_dtypes", "safetensors", "filelock"]
# ziglang behind a cache, as with ccache. A library's name holds a digest of its sources and flags.
CACHING_COMPILER = """
import os, pathlib, shutil, subprocess, sys
tools, output = pathlib.Path(os.environ["BUILD_TOOLS"]), pathlib.Path(sys.argv[-1])
system = sys.argv[sys.argv.index("-target") + 1] + "-"
if not (kept := tools / "ziglang" / (system + output.name)).exists():
    subprocess.run([tools / "ziglang/zig", *sys.argv[1:]], check=True)
    os.replace(shutil.copy(output, kept.with_suffix(".new")), kept)
shutil.copy(kept, output)
"""
SCRIPT = """
import json, sys, onnxruntime, genloop
results = {"where": genloop.__file__, "onnxruntime": onnxruntime.__version__}
for name, source, options in json.load(sys.stdin):
    model = genloop.load(source, device="cpu", **options)
    members = [model.sequence(tokens) for tokens in TOKENS]
    model.logits(members)
    for member in members:
        member.append(7)
    results[name] = model.kernels, members[0].logits().tolist(), model.logits(members).tolist()
print(json.dumps(results))
"""


def succeed(*command, **options):
    done = subprocess.run(command, capture_output=True, encoding="utf-8", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def packages(name, requirements):
    """The site-packages of a lasting environment that has only these."""
    environments.ensure(folder := environments.OUTSIDE / name, [requirements])
    return next(folder.glob("lib/*/site-packages"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("installs")


@pytest.fixture(scope="module")
def bare(home):
    return {"env": without_compilers(home / "bin"), "cwd": home}


@pytest.fixture(scope="module")
def building(home, bare):
    """Like `bare`, with the build's tools."""
    tools = packages("build-tools", PROJECT["build-system"]["requires"])
    (home / "caching/ziglang").mkdir(parents=True)
    (home / "caching/ziglang/__init__.py").touch()
    (home / "caching/ziglang/__main__.py").write_text(CACHING_COMPILER)
    paths = {"PYTHONPATH": f"{home / 'caching'}{os.pathsep}{tools}", "BUILD_TOOLS": str(tools)}
    return bare | {"env": bare["env"] | paths}


@pytest.fixture(scope="module")
def wheels(home, building):
    """What scripts/wheels.py builds, by platform."""
    succeed(sys.executable, ROOT / "scripts/wheels.py", home / "dist", **building)
    return {path.stem.rpartition("-")[2]: path for path in (home / "dist").iterdir()}


@pytest.fixture(scope="module")
def commands(home, bare, building, wheels):
    """The genloop command of a new environment for each way. They share the dependencies and the build's tools."""
    dependencies = packages("dependencies", PROJECT["project"]["dependencies"])
    source = fresh_checkout(home / "source")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        succeed("git", "-C", source, *arguments)

    def install(way):
        venv.create(home / way, symlinks=True)
        (next((home / way).glob("lib/*/site-packages")) / "dependencies.pth").write_text(str(dependencies))
        interpreter, origin = home / way / "bin/python", f"git+{source.as_uri()}"
        if way == "released":
            origin = wheels[LINUX]
        elif way != "git":
            succeed(interpreter, "-m", "hatchling", "build", "-t", way, "-d", home, **building | {"cwd": source})
            origin = next(home.glob("*.whl" if way == "wheel" else "*.tar.gz"))
        flags = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
        succeed(interpreter, "-m", "pip", "install", *flags, origin, **building if way in ("sdist", "git") else bare)
        return way, interpreter.with_name("genloop")

    with ThreadPoolExecutor() as pool:
        return dict([install("wheel"), *pool.map(install, ["sdist", "git", "released"])])


@pytest.fixture(scope="module")
def installed(home, commands):
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        wheel.extractall(home / "site")
    return home / "site"


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "released"])
def test_the_main_job_runs_on_native_kernels(commands, bare, checkpoint, way):
    answer = genloop.load(checkpoint, device="cpu").sequence("Hello").generate(12).text
    options = ["--raw", "--max-tokens", "12", "--kernels", "native"]
    assert succeed(commands[way], "run", checkpoint, "Hello", *options, **bare).split() == answer.split()
    assert not (bare["cwd"] / "cache/kernels").exists()  # they came with the install


def test_the_declared_dependencies_do_for_every_job(commands, bare, checkpoint, home):
    Image.fromarray(picture()).save(home / "picture.png")
    soundfile.write(home / "talk.flac", parakeet.melody([1, 2, 3]), 22050)
    (home / "prompts.txt").write_text("Hello\n")
    jobs = [
        ["batch", checkpoint, "prompts.txt", "answers.jsonl", "--max-tokens", "3"],
        ["run", checkpoint, "Hello", "--regex", "[ab]{3}"],
        ["inspect", checkpoint],
        ["run", write_architecture(home / "vision", "idefics3"), "Hi", "--image", "picture.png", "--max-tokens", "3"],
        ["transcribe", write_architecture(home / "whisper", "whisper"), "talk.flac"],
        ["transcribe", parakeet.write_parakeet(home / "ctc", "onnx-asr", parakeet.tuned_weights("ctc")), "talk.flac"],
    ]
    code = "import json, sys; from genloop.cli.main import main; sys.exit(max(map(main, json.load(sys.stdin))))"
    succeed(commands["wheel"].with_name("python"), "-c", code, input=json.dumps(jobs, default=str), **bare)


def test_no_import_relies_on_another_packages_dependency():
    def canonical(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    sources = "\n".join(path.read_text("utf-8") for path in (ROOT / "genloop").rglob("*.py"))
    modules = set(re.findall(r"^ *(?:import|from(?= \S+ import )) (\w+)", sources, re.MULTILINE))
    modules -= {*sys.stdlib_module_names, "genloop", "cupy", "ray", "onnxruntime_ep_webgpu"}  # the last are extras
    modules.remove("pydantic")  # imported only for a user's Pydantic class
    modules.remove("PyInstaller")  # imported only by the hook, which PyInstaller runs
    declared, providers = set(map(canonical, PROJECT["project"]["dependencies"])), packages_distributions()
    assert {module for module in modules if declared.isdisjoint(map(canonical, providers[module]))} == set()


def test_the_sdist_holds_sources_only(home, commands):
    with tarfile.open(next(home.glob("*.tar.gz"))) as sdist:
        names = [name.split("/", 1)[1] for name in sdist.getnames()]
    assert {name.split("/")[0] for name in names if "/" in name} == {
        "genloop",
        "kernels",
        "scripts",
        "docs",
        "examples",
    }
    assert [name for name in names if name.endswith((".so", ".pyc"))] == []


def test_the_wheel_holds_the_libraries_and_the_sources(installed):
    kernels = installed / "genloop" / "_kernels"
    assert sorted(path.name.split("_")[1] for path in kernels.glob("genloop_*")) == ["avx2", "avx512", "avxvnni"]
    assert all(
        path.exists() for path in (kernels / "cpu/matmul.c", kernels / "cuda/sample.cu", kernels / "../py.typed")
    )


def libraries_of(wheels, platform, builds, suffix, folder):
    assert wheels.keys() == {LINUX, WINDOWS, *ON_ARM}
    with zipfile.ZipFile(wheels[platform]) as wheel:
        wheel.extractall(folder)
    description = next(folder.glob("*.dist-info/WHEEL")).read_text()
    assert re.findall("Tag: (.*)", description) == [f"py3-none-{platform}"]
    kernels = folder / "genloop/_kernels"
    # The names that genloop derives from the wheel's own sources, and nothing else.
    names = [compiler.library_name(kernels / "cpu", name) for name in builds]
    libraries = [(kernels / name).with_suffix(suffix) for name in names]
    assert sorted(kernels.iterdir()) == [kernels / "cpu", kernels / "cuda", *libraries]
    return libraries


@pytest.mark.parametrize("platform", ON_ARM)
def test_a_wheel_for_arm_is_what_its_tag_says(wheels, platform, tmp_path):
    suffix, start, mark = ON_ARM[platform]
    [library] = libraries_of(wheels, platform, ["neon"], suffix, tmp_path)
    content = library.read_bytes()
    assert re.match(start, content, re.DOTALL)
    assert mark in content


@pytest.mark.parametrize(
    ("platform", "suffix", "kind", "allowed"),
    [
        (LINUX, ".so", "elf64-x86-64", r"lib(c|m|pthread|dl)\.so\.\d"),
        (WINDOWS, ".dll", "pei-x86-64", r"(?i)kernel32\.dll|api-ms-win-[\w-]+\.dll"),
    ],
)
def test_a_released_wheel_is_what_its_tag_says(wheels, platform, suffix, kind, allowed, tmp_path):
    for library in libraries_of(wheels, platform, ["avx2", "avx512", "avxvnni"], suffix, tmp_path):
        headers = succeed("objdump", "--private-headers", library)
        assert f"file format {kind}" in headers
        needed = re.findall(r"(?:NEEDED|DLL Name:) +(\S+)", headers)
        assert needed
        assert [name for name in needed if not re.fullmatch(allowed, name)] == []
        assert all(int(minor) <= 17 for minor in re.findall(r"GLIBC_2\.(\d+)", headers))
        exports = headers if platform == WINDOWS else succeed("nm", "--dynamic", "--defined-only", library)
        assert {"RegisterCustomOps", "genloop_lanes"} <= set(exports.split())


def test_onnxruntime_1_24(installed, checkpoint, plain, tmp_path):
    python, tokens = (
        environments.ensure(environments.OUTSIDE / "oldest", [OLDEST]),
        [some_tokens(n) for n in (5, 20, 300)],
    )
    jobs = [(kernels, str(checkpoint), {"precision": "fp32", "kernels": kernels}) for kernels in ("native", "stock")]
    jobs.append(("int4", str(checkpoint), {"precision": "int4"}))
    environment = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(installed), "GENLOOP_CACHE": str(tmp_path)}
    command = [python, "-c", SCRIPT.replace("TOKENS", repr(tokens))]
    done = subprocess.run(
        command, input=json.dumps(jobs), cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results["onnxruntime"].startswith("1.24.")
    assert results["where"].startswith(str(installed))

    want = np.stack([plain.logits([*each, 7])[-1] for each in tokens])
    for kernels in ("native", "stock"):
        assert results[kernels][0] == kernels
        assert_close(results[kernels][1], want[0])
        assert_close(results[kernels][2], want)
    here = genloop.load(checkpoint, device="cpu", precision="int4")
    assert results["int4"][0] == "native"
    np.testing.assert_array_equal(results["int4"][2], here.logits([here.sequence([*each, 7]) for each in tokens]))
