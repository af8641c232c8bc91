"""An onnxruntime-genai folder whose config has a joiner."""

from pathlib import Path
from typing import Any

from genloop.errors import ModelError
from genloop.loading.layouts import frames
from genloop.manifest import Manifest, TensorNames
from genloop.storage.files import damaged

_SECTIONS = {"encoder": "encoder", "decoder": "decoder", "joint": "joiner"}


def read(path: Path, model: dict[str, Any]) -> Manifest:
    """`model` is that section of the config at `path`."""

    def text(*keys: str) -> str:
        value: Any = model
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value if isinstance(value, str) else ""

    folder = path.parent
    if not text("type").startswith("parakeet"):
        raise ModelError(f"{folder} holds a {text('type')} transducer. Of genai's, genloop runs only Parakeet.")
    graphs = {role: text(section, "filename") for role, section in _SECTIONS.items()}
    if not all(graphs.values()):
        raise damaged(path, "the encoder, the decoder and the joiner each need a filename")
    states = [
        (text("decoder", "inputs", state), text("decoder", "outputs", state))
        for state in ("lstm_hidden_state", "lstm_cell_state")
    ]
    return frames.described(
        folder,
        "onnxruntime-genai",
        graphs,
        "tokenizer.json" if (folder / "tokenizer.json").exists() else "vocab.txt",
        names=TensorNames(states=tuple(states) if all(map(all, states)) else ()),
        settings={key: value for key, value in model.items() if not isinstance(value, dict)},
        width_last=True,
        frame_input=text("joiner", "inputs", "encoder_outputs"),
    )
