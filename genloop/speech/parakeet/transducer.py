"""A transducer's prediction network and joint, on buffers that are bound once."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.errors import ModelError
from genloop.loading.layouts.frames import FrameManifest
from genloop.runtime.device import Device
from genloop.runtime.dtypes import is_float
from genloop.runtime.stage import Binding, Stage

Array = NDArray[Any]


class Transducer:
    """Serves one recording. Exporters name tensors as they please, so these are told apart by type, rank and order.

    Without a `decoder`, the joint holds the prediction network too, and runs it at every step.
    """

    def __init__(self, manifest: FrameManifest, joint: Stage, decoder: Stage | None, width: int, blank: int) -> None:
        self._width_last, joint_floats = manifest.width_last, _floats(joint.inputs)
        frame = manifest.frame_input or next(iter(joint_floats), "")
        others = [name for name in joint_floats if name != frame]
        predictor = decoder or joint
        pasts = _floats(decoder.inputs) if decoder else others
        presents = _floats(predictor.outputs)[1:]
        pairs = manifest.names.states or tuple(zip(pasts, presents, strict=False))
        targets = [name for name, spec in predictor.inputs.items() if len(spec.shape) == 2 and spec.dtype.kind == "i"]
        is_paired = sorted(past for past, _ in pairs) == sorted(pasts) and all(
            present in predictor.outputs for _, present in pairs
        )
        if frame not in joint_floats or len(targets) != 1 or not is_paired or (decoder and len(others) != 1):
            raise ModelError(
                f"{manifest.folder} is not a NeMo transducer: its {predictor.name} takes {', '.join(predictor.inputs)} "
                f"and gives {', '.join(predictor.outputs)}. Use an export of Parakeet."
            )
        self._decoder = _Bound(decoder, {}) if decoder else None
        shapes = {frame: self._shape(width)}
        if self._decoder:
            name = next(name for name in _floats(predictor.outputs) if name not in dict(pairs).values())
            self._prediction = self._decoder.outputs[name].reshape(-1)
            shapes[others[0]] = self._shape(len(self._prediction))
        self._joint = _Bound(joint, shapes)
        bound = self._decoder or self._joint
        self._frame, self._target = self._joint.inputs[frame].reshape(-1), bound.inputs[targets[0]]
        self._predicted = self._joint.inputs[others[0]].reshape(-1) if decoder else np.empty(0)
        self._states = [(bound.inputs[past], bound.outputs[present]) for past, present in pairs]
        self.scores: Array = self._joint.outputs[_floats(joint.outputs)[0]].reshape(-1)
        for _, present in self._states:
            present[...] = 0
        self.accept(blank)

    def _shape(self, width: int) -> tuple[int, ...]:
        return (1, 1, width) if self._width_last else (1, width, 1)

    def score(self, frame: Array) -> None:
        """Fills `scores`: a logit for each token, and in a TDT one for each duration after those."""
        self._frame[...] = frame
        self._joint.run()

    def accept(self, token: int) -> None:
        """Moves the prediction network on. A blank must not, except at the start."""
        for past, present in self._states:
            past[...] = present
        self._target[...] = token
        if self._decoder:
            self._decoder.run()
            self._predicted[...] = self._prediction


class _Bound:
    """A stage with a host buffer for every tensor. An open axis has size 1, and so has every length."""

    def __init__(self, stage: Stage, shapes: dict[str, tuple[int, ...]]) -> None:
        self.inputs: dict[str, Array] = {}
        for name, spec in stage.inputs.items():
            declared = tuple(axis if isinstance(axis, int) else 1 for axis in spec.shape)
            shape = shapes.get(name, declared)
            shape = declared if math.prod(declared) == math.prod(shape) else shape
            self.inputs[name] = np.full(shape, len(shape) == 1, spec.dtype)
        self.outputs = {name: np.array(array) for name, array in stage.run(self.inputs).items()}
        binding = Binding(stage, Device())
        for name, array in self.inputs.items():
            binding.attach_input(name, array)
        for name, array in self.outputs.items():
            binding.attach_output(name, array)
        self.run = binding.run_attached


def _floats(specs: dict[str, Any]) -> list[str]:
    return [name for name, spec in specs.items() if is_float(spec.dtype)]
