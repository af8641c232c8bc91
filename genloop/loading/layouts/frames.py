"""What the layouts of CTC and transducer models share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from genloop.errors import ModelError
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest

_SUFFIXES = {"fp32": "", "int8": ".int8", "fp16": ".fp16", "bf16": ".bf16", "int4": ".int4"}


@dataclass(frozen=True)
class FrameManifest(Manifest):
    """Its stages are an "encoder" and, in a transducer, a "joint" with perhaps a "decoder" before it."""

    walks_frames: bool = True
    pieces: Path = Path()  # lines of a piece and its id, or a tokenizer.json
    settings: Mapping[str, Any] = field(default_factory=dict)  # unchecked, and under the names that genai gives them
    width_last: bool = False  # the joint takes `[1, 1, width]`, not `[1, width, 1]`
    frame_input: str = ""  # the joint's, unless it is the first


def pick_stems(stems: Mapping[str, str], files: Files, wanted: Wanted) -> Graphs | None:
    """For each role, STEM.onnx or a variant such as STEM.int8.onnx. A graph that the user named sets the precision."""
    offered = {
        role: {precision: name for precision, suffix in _SUFFIXES.items() if (name := f"{stem}{suffix}.onnx") in files}
        for role, stem in stems.items()
    }
    if not all(offered.values()):
        return None
    if wanted.graph:
        named = [precision for each in offered.values() for precision, name in each.items() if name == wanted.graph]
        if not named:
            return None
        wanted = Wanted(wanted.device, named[0])
    elif isinstance(wanted.precision, str) and wanted.precision not in offered["encoder"]:
        raise ModelError(
            f"The export has no {wanted.precision} encoder. Choose the precision {' or '.join(offered['encoder'])}."
        )
    sole = {role: name for role, each in offered.items() for name in each.values() if len(each) == 1}
    return {role: sole.get(role) or wanted.variant(role, each) for role, each in offered.items()}


def described(folder: Path, layout: str, graphs: Graphs, pieces: str, **more: Any) -> FrameManifest:
    stages = {role: folder / name for role, name in graphs.items()}
    scorer = stages.get("joint", stages["encoder"])
    return FrameManifest(folder, layout, scorer, family="parakeet", stages=stages, pieces=folder / pieces, **more)
