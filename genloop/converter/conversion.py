"""A conversion under way: the graphs that an architecture has written, and their sections of genai_config.json."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from genloop.converter.checkpoint import Checkpoint
from genloop.converter.decoder import CROSS, PAST, PRESENT
from genloop.converter.forms import ConversionTarget
from genloop.converter.layers import Layers
from genloop.graph.optimize.plain_operators import plain_operators
from genloop.graph.weights import WeightFile
from genloop.runtime.devices import device_class

_PER_LAYER = (("past", PAST), ("present", PRESENT), ("cross", CROSS))


class Conversion:
    def __init__(self, checkpoint: Checkpoint, output: Path, target: ConversionTarget) -> None:
        self.target = target
        self.sections: dict[str, dict[str, Any]] = {}  # of genai_config.json, by role
        self.kept: dict[str, dict[str, str]] = {}  # each stage's `Graph.kept`, by role
        self.checkpoint = checkpoint
        self._output = output

    @contextlib.contextmanager
    def stage(self, role: str) -> Iterator[Layers]:
        """The graph that is built within the block is written at its end."""
        name = "model.onnx" if role == "decoder" else f"{role}.onnx"
        target = self.target.of(role)
        with (self._output / f"{name}.data").open("wb") as file:
            layers = Layers(role, WeightFile(file), target, self.checkpoint)
            yield layers
        model = layers.model()
        if device_class(target.device).needs_plain_operators:
            plain_operators(model.graph)
        (self._output / name).write_bytes(ir.to_proto(model).SerializeToString())
        self.sections[role] = {
            "filename": name,
            "session_options": {"provider_options": [] if target.device == "cpu" else [{target.device: {}}]},
            "inputs": _names(model.graph.inputs),
            "outputs": _names(model.graph.outputs),
        }
        self.kept[role] = layers.kept


def _names(values: Iterable[ir.Value]) -> dict[str, str]:
    """A section's inputs or outputs. Those that each layer has are given once, as a pattern."""
    patterns = {f"{side}_{kind}_names": prefix + kind for side, prefix in _PER_LAYER for kind in ("key", "value")}
    names = [str(value.name) for value in values]
    plain = {name: name for name in names if "." not in name}
    return plain | {key: pattern for key, pattern in patterns.items() if pattern % 0 in names}
