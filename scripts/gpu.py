"""Runs every test and benchmark that needs a real GPU, on generated models.

    python scripts/gpu.py           in an environment of its own, with the cuda and webgpu extras
    python scripts/gpu.py --here    with this Python as it is, which needs genloop's dependencies, pytest and hypothesis

What the machine lacks is left out, with the reason. It fails if a step fails, or if there is no GPU at all.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from environments import OUTSIDE, ROOT, ensure, hand_over

# About 240M weights, with the vocabulary that the sampling target names.
SHAPE = {
    "vocab_size": 150_000,
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 20,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def usable() -> set[str]:
    from genloop.errors import DeviceError
    from genloop.runtime.cuda import CudaDevice
    from genloop.runtime.webgpu import WebGpuDevice

    openers = {
        "CuPy": CudaDevice,
        "cuda": lambda: CudaDevice.open(None, 0, named=True),
        "webgpu": lambda: WebGpuDevice(allow_software=False),
    }
    found = set()
    for name, opener in openers.items():
        try:
            opener()
            found.add(name)
        except DeviceError as error:
            print(f"Leaving out {name}: {error}")
    return found


def run(*arguments: str | Path) -> bool:
    print("\n$ python -m", *arguments, flush=True)
    return not subprocess.call([sys.executable, "-m", *arguments], cwd=ROOT)


def benchmark(model: Path, device: str) -> bool:
    output = model / f"{device}.json"
    if not run("genloop.bench", model, "--device", device, "--json", output):
        return False
    measures = {measure["name"]: measure["values"] for measure in json.loads(output.read_text("utf-8"))["measures"]}
    step = measures["decode step at 2000"]
    print(f"Decoding at 2,000 tokens: {step['plain loop'] / step['genloop']:.2f} x the plain loop (target: at least 2)")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--here", action="store_true", help="install nothing")
    parser.add_argument("--cuda12", action="store_true", help="install the extra for CUDA 12")
    options = parser.parse_args()
    if not options.here:
        stamp = (ROOT / "pyproject.toml").read_text("utf-8")
        extra = "cuda12" if options.cuda12 else "cuda"
        python = ensure(OUTSIDE / f"gpu-{extra}", [["--editable", f"{ROOT}[dev,{extra},webgpu]"]], stamp)
        hand_over(python, __file__, "--here")

    sys.path.insert(0, str(ROOT))
    found = usable()
    if not found:
        sys.exit("There is no GPU to test.")
    from tests.support.tiny import write_checkpoint

    markers = [marker for name, marker in (("CuPy", "gpu"), ("webgpu", "webgpu")) if name in found]
    passed = {"tests": run("pytest", "-q", "-rs", "tests/devices", "-m", f"({' or '.join(markers)}) and not real")}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GENLOOP_CACHE"] = str(Path(folder) / "cache")
        devices = sorted(found - {"CuPy"})
        model = Path(folder) / "generated"
        if devices:
            write_checkpoint(model, **SHAPE)
        if "CuPy" in found:
            arguments = [model] if "cuda" in found else []
            passed["sampling"] = run("genloop.bench.sampling", *arguments)
        for device in devices:
            passed[f"benchmark on {device}"] = benchmark(model, device)
    print("\n" + "\n".join(f"{name}: {'ran' if ok else 'FAILED'}" for name, ok in passed.items()))
    sys.exit(not all(passed.values()))


main()
