"""A pipeline from mobius, with a folder for each stage. Its text models are plain genai folders, or lone graphs."""

import dataclasses
from pathlib import Path

from genloop.loading.layouts import configs, genai
from genloop.loading.layouts.wanted import Files, Graphs, Wanted
from genloop.manifest import Manifest

_FOLDERS = {
    "decoder": ("decoder",),
    "encoder": ("encoder",),
    "vision": ("vision_encoder", "vision"),
    "embedding": ("embedding",),
}


def pick(files: Files, wanted: Wanted) -> Graphs | None:
    offered = {role: [f"{folder}/model.onnx" for folder in folders] for role, folders in _FOLDERS.items()}
    graphs = {role: name for role, names in offered.items() for name in names if name in files}
    return graphs if "decoder" in graphs and wanted.graph in (None, graphs["decoder"]) else None


def read(folder: Path, graphs: Graphs) -> Manifest:
    """Its genai_config.json is optional. For Whisper it names no encoder, no model type and no end token."""
    manifest = configs.described(folder, "mobius", graphs)
    if (folder / genai.CONFIG).exists():
        stated = genai.read(folder, graphs)
        manifest = dataclasses.replace(
            stated,
            layout="mobius",
            stages={**manifest.stages, **stated.stages},
            start_id=manifest.start_id,
            family=manifest.family if stated.family == "unknown" else stated.family,
        )
    if "encoder" in graphs and not manifest.family and configs.added_token(folder, configs.WHISPER_START) is not None:
        end = configs.added_token(folder, "<|endoftext|>")
        return dataclasses.replace(manifest, family="whisper", eos_ids=() if end is None else (end,))
    return manifest
