"""Exports made by other tools, for the tests and the benchmark. Each is made once, and kept outside the checkout."""

import hashlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from scripts import environments

_DOWNLOAD = (
    "import sys; from huggingface_hub import snapshot_download; "
    "print(snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.jinja', '*.txt', 'model*.safetensors']))"
)


def genai_export(hub_id: str, precision: str) -> Path:
    """The folder that onnxruntime-genai's builder makes of that model, for the CPU."""
    return _export("genai", hub_id, precision, lambda checkpoint, folder: build_genai(checkpoint, folder, precision))


def optimum_export(hub_id: str, task: str = "text-generation") -> Path:
    """The folder that optimum makes of that model, in float32 and with a cache."""
    return _export("optimum", hub_id, "fp32", lambda checkpoint, folder: build_optimum(checkpoint, folder, task))


def mobius_export(hub_id: str) -> Path:
    """The folder that mobius makes of that model, in float32 and for the CPU."""
    return _export("mobius", hub_id, "fp32", build_mobius)


def checkpoint_of(hub_id: str) -> Path:
    """The transformers folder in the hub's cache."""
    printed = subprocess.check_output([environments.reference(), "-c", _DOWNLOAD, hub_id], text=True)
    return Path(printed.splitlines()[-1])


def _export(tool: str, hub_id: str, precision: str, build: Callable[[Path, Path], Path]) -> Path:
    smol = re.fullmatch(r"HuggingFaceTB/SmolLM2-(\w+)-Instruct", hub_id)
    name = smol[1] if smol else hub_id.replace("/", "--")
    folder = environments.OUTSIDE / f"{tool}-{name}-{precision}"
    with environments.alone_with(folder):
        if not folder.is_dir():
            print(f"Exporting {hub_id} to {folder} ...", file=sys.stderr)
            build(checkpoint_of(hub_id), folder)
    return folder


def build_genai(checkpoint: Path, folder: Path, precision: str) -> Path:
    command = [environments.reference(), Path(__file__).with_name("genai_builder.py"), "-i", checkpoint, "-o", "export"]
    return _build([*command, "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"], folder)


def build_optimum(checkpoint: Path, folder: Path, task: str = "text-generation", *options: str) -> Path:
    command = [environments.optimum().with_name("optimum-cli"), "export", "onnx", "-m", checkpoint]
    return _build([*command, "--task", f"{task}-with-past", *options, "export"], folder)


def build_mobius(checkpoint: Path, folder: Path, provider: str = "cpu") -> Path:
    command = [environments.reference().with_name("mobius"), "build", "--config", checkpoint, "--dtype", "f32"]
    return _build([*command, "--ep", provider, "--runtime", "ort-genai", "export"], folder)


def _build(command: list[str | Path], folder: Path) -> Path:
    """Runs an exporter that writes to `export`. `folder` appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # exporters also litter their working folder
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
        Path(scratch, "export").rename(folder)
    return folder


def made_once(name: str, script: Path, make: Callable[[Path], object]) -> Path:
    """A folder that `make` fills, kept until `script` changes. It appears whole or not at all."""
    folder = environments.OUTSIDE / "made" / f"{name}-{hashlib.sha256(script.read_bytes()).hexdigest()[:12]}"
    with environments.alone_with(folder):
        if not folder.is_dir():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                partial = Path(scratch, "partial")
                partial.mkdir()
                make(partial)
                partial.rename(folder)
    return folder
