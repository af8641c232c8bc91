"""A NeMo model as sherpa-onnx exports it. The settings are in the encoder's metadata."""

from pathlib import Path

from genloop.loading.layouts import frames
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest


def pick(files: Files, wanted: Wanted) -> Graphs | None:
    if "tokens.txt" not in files:
        return None
    transducer = frames.pick_stems({"encoder": "encoder", "decoder": "decoder", "joint": "joiner"}, files, wanted)
    return transducer or frames.pick_stems({"encoder": "model"}, files, wanted)


def read(folder: Path, graphs: Graphs) -> Manifest:
    return frames.described(folder, "sherpa-onnx", graphs, "tokens.txt")
