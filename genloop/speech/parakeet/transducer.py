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
    """Serves one recording. Exporters name tensors differently, so they are told apart by type, rank and order.

    Without a `decoder`, the joint holds the prediction network too, and runs it at every step.
    """

    def __init__(self, manifest: FrameManifest, joint: Stage, decoder: Stage | None, width: int, blank: int) -> None:
        self._width_last = manifest.width_last
        joint_inputs = _float_names(joint.inputs)
        frame_input = manifest.frame_input or next(iter(joint_inputs), "")
        other_inputs = [name for name in joint_inputs if name != frame_input]  # the prediction, or else LSTM states

        predictor = decoder or joint  # the stage that holds the prediction network
        pasts = _float_names(decoder.inputs) if decoder else other_inputs
        presents = _float_names(predictor.outputs)[1:]
        state_pairs = manifest.names.states or tuple(zip(pasts, presents, strict=False))
        token_inputs = [
            name for name, spec in predictor.inputs.items() if len(spec.shape) == 2 and spec.dtype.kind == "i"
        ]
        is_recognized = (
            frame_input in joint_inputs
            and len(token_inputs) == 1
            and sorted(past for past, _ in state_pairs) == sorted(pasts)
            and all(present in predictor.outputs for _, present in state_pairs)
            and (decoder is None or len(other_inputs) == 1)
        )
        if not is_recognized:
            raise ModelError(
                f"{manifest.folder} is not a NeMo transducer: its {predictor.name} takes {', '.join(predictor.inputs)} "
                f"and gives {', '.join(predictor.outputs)}. Use an export of Parakeet."
            )

        self._decoder = _BoundStage(decoder, {}) if decoder else None
        joint_shapes = {frame_input: self._joint_shape(width)}
        if self._decoder:
            state_outputs = dict(state_pairs).values()
            prediction = next(name for name in _float_names(predictor.outputs) if name not in state_outputs)
            self._prediction_output = self._decoder.outputs[prediction].reshape(-1)
            joint_shapes[other_inputs[0]] = self._joint_shape(len(self._prediction_output))
        self._joint = _BoundStage(joint, joint_shapes)

        # Views of the bound buffers.
        bound_predictor = self._decoder or self._joint
        self._frame_input = self._joint.inputs[frame_input].reshape(-1)  # [width]
        self._token_input = bound_predictor.inputs[token_inputs[0]]  # [1, 1]
        self._prediction_input = self._joint.inputs[other_inputs[0]].reshape(-1) if decoder else np.empty(0)
        self._states = [
            (bound_predictor.inputs[past], bound_predictor.outputs[present]) for past, present in state_pairs
        ]
        self.scores: Array = self._joint.outputs[_float_names(joint.outputs)[0]].reshape(-1)  # [tokens + durations]

        for _, present in self._states:
            present[...] = 0
        self.accept(blank)

    def _joint_shape(self, width: int) -> tuple[int, ...]:
        return (1, 1, width) if self._width_last else (1, width, 1)

    def score(self, frame: Array) -> None:
        """Fills `scores`: a logit for each token, and in a TDT one for each duration after those."""
        self._frame_input[...] = frame
        self._joint.run()

    def accept(self, token: int) -> None:
        """Feeds an emitted token to the prediction network. The blank is fed only once, as the start token."""
        for past, present in self._states:
            past[...] = present
        self._token_input[...] = token
        if self._decoder:
            self._decoder.run()
            self._prediction_input[...] = self._prediction_output


class _BoundStage:
    """A stage with a host buffer for every tensor. A dynamic axis has size 1, unless `shapes` says otherwise."""

    def __init__(self, stage: Stage, shapes: dict[str, tuple[int, ...]]) -> None:
        self.inputs: dict[str, Array] = {}
        for name, spec in stage.inputs.items():
            declared = tuple(axis if isinstance(axis, int) else 1 for axis in spec.shape)
            shape = shapes.get(name, declared)
            if math.prod(declared) == math.prod(shape):
                shape = declared
            is_length = len(shape) == 1  # of the frames or the tokens, and a step has one of each
            self.inputs[name] = np.full(shape, 1 if is_length else 0, spec.dtype)
        self.outputs = {name: np.array(array) for name, array in stage.run(self.inputs).items()}
        binding = Binding(stage, Device())
        for name, array in self.inputs.items():
            binding.attach_input(name, array)
        for name, array in self.outputs.items():
            binding.attach_output(name, array)
        self.run = binding.run_attached


def _float_names(specs: dict[str, Any]) -> list[str]:
    return [name for name, spec in specs.items() if is_float(spec.dtype)]
