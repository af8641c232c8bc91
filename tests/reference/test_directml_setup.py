"""The command that makes a DirectML environment, with the real pip on small wheels that overwrite each other."""

import os
import shutil
import subprocess
import venv
import zipfile

import pytest

from genloop import directml_setup
from genloop.runtime.installing import DIRECTML_COMMAND
from tests.support.helpers import ROOT

pytestmark = pytest.mark.reference

# A checkout's build backend, which hands over a wheel that is ready.
BACKEND = """
import pathlib, shutil
def build_wheel(folder, config_settings=None, metadata_directory=None):
    return pathlib.Path(shutil.copy(next(pathlib.Path().glob("*.whl")), folder)).name
"""
STATE = """
import onnxruntime, importlib.metadata as metadata
from genloop.runtime.installing import onnxruntime_wheels
print(metadata.version("genloop"), onnxruntime.WHEEL, *onnxruntime_wheels())
"""


def write_wheel(folder, name, version, files, *requirements):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = files | {
        f"{stem}.dist-info/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {each}" for each in requirements)]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{stem}.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


class Environment:
    """Its path has a space and an accent, and pip sees only the wheels in `index`."""

    def __init__(self, home):
        self.home, self.index, self.folder = home, home / "index", home / "my é venv"
        self.index.mkdir()
        for name, version in [("onnxruntime", "1.32.0"), ("onnxruntime-gpu", "1.32.0")]:
            self.publish(name, version)
        venv.create(self.folder, with_pip=True, symlinks=True)
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))}
        self.variables |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self.index), "PIP_NO_COMPILE": "0"}
        self.variables |= {"XDG_CONFIG_HOME": str(home / "config"), "XDG_CONFIG_DIRS": str(home / "config")}

    def publish(self, name, version):
        write_wheel(self.index, name, version, {"onnxruntime/__init__.py": f"WHEEL = {name!r}"})

    def genloop(self, version, folder=None):
        names = ["__init__", "errors", "directml_setup", "runtime/__init__", "runtime/installing"]
        files = {f"genloop/{name}.py": (ROOT / f"genloop/{name}.py").read_text("utf-8") for name in names}
        return write_wheel(folder or self.home, "genloop", version, files, "onnxruntime-gpu>=1.24")

    def python(self, *arguments, cwd=None, fails=False):
        command = [self.folder / "bin/python", *arguments]
        done = subprocess.run(command, env=self.variables, cwd=cwd or self.home, capture_output=True, text=True)
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stderr if fails else done.stdout

    def install(self, *arguments, **options):
        return self.python("-m", "pip", "install", *arguments, **options)

    def set_up(self, *arguments, **options):
        return self.python(*DIRECTML_COMMAND.split()[1:], *arguments, **options)

    def state(self):
        """genloop's version, the wheel whose files are in place, and the wheels that genloop finds."""
        return self.python("-c", STATE).split()


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


def test_one_command_in_a_checkout_and_no_upgrade_undoes_it(environment, tmp_path):
    environment.publish("onnxruntime-directml", "1.24.4")
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "genloop", checkout / "genloop", ignore=shutil.ignore_patterns("_kernels", "__pycache__"))
    (checkout / "backend.py").write_text(BACKEND)
    (checkout / "pyproject.toml").write_text("[build-system]\nrequires=[]\nbuild-backend='backend'\nbackend-path=['.']")
    environment.genloop("1", checkout)
    environment.set_up(cwd=checkout)
    assert environment.state() == ["1", "onnxruntime-directml", "onnxruntime-directml"]

    ways = [[], ["--upgrade"], ["--upgrade", "--upgrade-strategy=eager"], ["--force-reinstall"]]
    for version, flags in enumerate(ways, 2):
        environment.install(*flags, environment.genloop(str(version)))
        assert environment.state() == [str(version), "onnxruntime-directml", "onnxruntime-directml"]
    environment.python("-m", "pip", "check")
    environment.install("onnxruntime-gpu>=1.28", fails=True)

    environment.set_up("--undo")
    environment.install("--force-reinstall", environment.genloop("6"))
    assert environment.state() == ["6", "onnxruntime-gpu", "onnxruntime-gpu"]


def test_it_cures_mixed_wheels_and_keeps_the_users_constraints(environment, tmp_path):
    environment.install(environment.genloop("1"))
    assert "nothing was changed" in environment.set_up(fails=True)  # as where DirectML has no wheel
    assert environment.state() == ["1", "onnxruntime-gpu", "onnxruntime-gpu"]

    environment.publish("onnxruntime-directml", "1.24.4")
    (tmp_path / "own.txt").write_text("genloop<2")
    environment.python("-m", "pip", "config", "--user", "set", "global.constraint", tmp_path / "own.txt")
    for intruder in ("onnxruntime-directml", "onnxruntime"):
        environment.install(intruder)
        assert len(environment.state()) == 4
        environment.set_up()
        assert environment.state() == ["1", "onnxruntime-directml", "onnxruntime-directml"]
    environment.install(environment.genloop("2"), fails=True)


def test_each_environment_resolves_for_each_system(tmp_path):
    """With the real wheels' metadata. uv, unlike pip, reads markers for another system."""
    from scripts import environments

    uv = environments.ensure(environments.OUTSIDE / "uv", [["uv"]]).with_name("uv")

    def resolved(system, *options):
        command = [uv, "pip", "compile", "--quiet", "--no-header", "--no-annotate", "--only-binary=:all:", *options]
        command += ["--python-version=3.11", f"--python-platform={system}", ROOT / "pyproject.toml"]
        lines = subprocess.check_output(command, text=True).splitlines()
        return {line.split("=")[0].split()[0]: line for line in lines}

    for system in ("x86_64-manylinux_2_35", "x86_64-pc-windows-msvc"):
        for extra, cuda, other in (("cuda", "13", "12"), ("cuda12", "12", "13")):
            packages = resolved(system, f"--extra={extra}")
            assert {f"cupy-cuda{cuda}x", f"nvidia-cudnn-cu{cuda}", "onnxruntime-gpu"} <= packages.keys()
            assert any(name.startswith("nvidia-cublas") for name in packages)
            assert [name for name in packages if name.endswith(f"-cu{other}") or name == "onnxruntime"] == []

    (tmp_path / "constraints.txt").write_text(
        f"onnxruntime-gpu @ {directml_setup.write_placeholder(tmp_path).as_uri()}"
    )
    packages = resolved("x86_64-pc-windows-msvc", f"--constraint={tmp_path / 'constraints.txt'}")
    assert packages["onnxruntime-directml"] == "onnxruntime-directml==1.24.4"
    assert "directml" in packages["onnxruntime-gpu"]
    assert "onnxruntime" not in packages
