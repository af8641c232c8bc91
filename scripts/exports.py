"""Exports made by other tools, for the tests and the benchmark. Each is made once, and kept outside the checkout."""

import hashlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

if __package__:
    from scripts import environments
else:
    import environments

_DOWNLOAD = (
    "import sys; from huggingface_hub import snapshot_download; "
    "print(snapshot_download(sys.argv[1], allow_patterns=['*.json', '*.jinja', '*.txt', 'model*.safetensors']))"
)


def genai_export(hub_id: str, precision: str) -> Path:
    """The folder that onnxruntime-genai's builder makes of that model, for the CPU."""
    smol = re.fullmatch(r"HuggingFaceTB/SmolLM2-(\w+)-Instruct", hub_id)
    folder = environments.OUTSIDE / f"genai-{smol[1] if smol else hub_id.replace('/', '--')}-{precision}"
    if not folder.is_dir():
        print(f"Exporting {hub_id} to {folder} ...", file=sys.stderr)
        checkpoint = subprocess.check_output([environments.reference(), "-c", _DOWNLOAD, hub_id], text=True)
        build_genai(Path(checkpoint.splitlines()[-1]), folder, precision)
    return folder


def build_genai(checkpoint: Path, folder: Path, precision: str) -> Path:
    """Runs the builder on a transformers folder. `folder` appears whole or not at all."""
    command = [environments.reference(), "-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-o", "export"]
    command += ["-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # the builder also litters its working folder
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"onnxruntime-genai's builder failed on {checkpoint}:\n{done.stderr[-3000:]}")
        if not folder.is_dir():  # unless another process was faster
            Path(scratch, "export").rename(folder)
    return folder


def made_once(name: str, script: Path, make: Callable[[Path], object]) -> Path:
    """A folder that `make` fills, kept until `script` changes. It appears whole or not at all."""
    folder = environments.OUTSIDE / "made" / f"{name}-{hashlib.sha256(script.read_bytes()).hexdigest()[:12]}"
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (partial := Path(scratch, "partial")).mkdir()
            make(partial)
            if not folder.is_dir():
                partial.rename(folder)
    return folder
