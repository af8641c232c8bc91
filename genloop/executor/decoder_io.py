"""A decoder's extra inputs and outputs: those beyond ids, positions, the cache and logits.

They are an encoder's output, images for cross-attention, hidden states, and whatever a user's own graph declares.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.errors import InputError, ModelError
from genloop.executor.conditioning import IMAGE_MASK, IMAGES, Callback, Conditioning, ImageSpan, rows_at
from genloop.executor.outputs import Outputs
from genloop.executor.passes import Chunk
from genloop.loading.decoder import Decoder
from genloop.manifest import HIDDEN_STATES, LAYER, TAIL_AXIS
from genloop.runtime.device import Buffer

HostInputs = dict[str, NDArray[Any]]  # by name: the small arrays that are bound anew for each pass


class DecoderIO:
    """Checks the values that users give for them, and makes each pass's share of those values."""

    def __init__(self, decoder: Decoder) -> None:
        stage = decoder.stage
        names = decoder.manifest.names
        self._stage = stage
        usual = {names.ids, names.embeds, names.mask, names.positions, names.logits}
        usual |= {name for pair in names.cache + names.states for name in pair}
        self.inputs = [name for name in stage.inputs if name not in usual and not name.startswith("genloop.")]
        self.outputs = [name for name in stage.outputs if name not in usual and not name.startswith(LAYER)]
        self._layers = names.layers
        self._first_pass = decoder.first_pass

        # An input has a value for each token if one of its axes has the same symbolic name as the ids' second.
        token_axis_name = (stage.inputs.get(names.ids) or stage.inputs[names.embeds]).shape[1]
        self.token_axes = {
            name: stage.inputs[name].shape.index(token_axis_name)
            for name in self.inputs
            if isinstance(token_axis_name, str) and token_axis_name in stage.inputs[name].shape
        }
        self.attends_to_images = {IMAGES, IMAGE_MASK} <= set(self.inputs)
        if self.attends_to_images:
            self.token_axes[IMAGE_MASK] = 1
        # The outputs that have a row for each token of a pass. Any other is read from passes of one token.
        self._per_token = {name for name in names.layers if name not in self.outputs}
        for name in self.outputs:
            shape = stage.outputs[name].shape
            axis = shape[1] if len(shape) > 1 else None
            has_fixed_rows = axis == token_axis_name and all(isinstance(size, int) for size in shape[2:])
            if isinstance(axis, str) and (axis == TAIL_AXIS or name == HIDDEN_STATES or has_fixed_rows):
                self._per_token.add(name)
        self._last_stack: tuple[list[str], Buffer] | None = None  # images' keys, and their stacked features

    # What users give.

    def checked_outputs(self, names: Any) -> tuple[str, ...]:
        wanted = [names] if isinstance(names, str) else arguments.items("outputs", names, "names")
        for name in wanted:
            if name not in self.outputs:
                others = ", ".join(self.outputs) or "it has none"
                raise InputError(f"The decoder has no further output {name!r}. Choose from these: {others}.")
        return tuple(wanted)

    def layer_output(self, layer: Any) -> str:
        """The name under which a request asks for transformers' `hidden_states[layer]`."""
        index = arguments.integer("layer", layer)
        count = len(self._layers)
        if not count:
            raise ModelError(
                "This decoder's layers cannot be told apart with certainty: its graph is not a plain run of like "
                "residual layers, or it runs on WebGPU. Leave out layer=, use another device, or export the model "
                "with the wanted hidden states as outputs."
            )
        if not -count <= index < count:
            raise InputError(
                f"There is no layer {index}. Pass 0 for the embeddings, up to {count - 1} for the last layer's result, "
                f"or -{count} to -1 to count from the end."
            )
        return self._layers[index]

    def checked_inputs(self, inputs: Any, from_encoder: Mapping[str, Buffer]) -> dict[str, NDArray[Any] | Callback]:
        """Arrays are copied. An input with a token axis may be missing, since it can come with appended content."""
        if not isinstance(inputs, Mapping):
            raise InputError(f"inputs must be a dict of arrays or callbacks, not {type(inputs).__name__}.")
        accepted = self._user_inputs(from_encoder)
        for name in inputs:
            if name not in accepted:
                listed = ", ".join(accepted) or "none"
                raise InputError(f"The decoder has no further input {name!r}. It takes: {listed}.")
        for name in accepted:
            if name not in inputs and name not in self.token_axes:
                raise self._missing(name)
        return {name: self._checked_input(name, value) for name, value in inputs.items()}

    def dummy_inputs(self) -> dict[str, NDArray[Any] | Callback]:
        """Ones of the right shapes, for trying the decoder out."""
        inputs = {}
        for name in self._user_inputs({}):
            spec = self._stage.inputs[name]
            inputs[name] = np.ones(_smallest_shape(spec.shape), spec.dtype)
        return self.checked_inputs(inputs, {})

    def tokens_first(self, name: str, value: Any) -> NDArray[Any]:
        """A copy of a per-token input, as [positions, ...]."""
        rows = np.moveaxis(self._copied(name, value), self.token_axes[name], 0)
        if self._is_image_mask(name) and rows.shape[1] != 1:
            raise InputError(f"{name} is for {rows.shape[1]} texts. Give it one: [1, tokens, images].")
        if not len(rows):
            raise InputError(f"The input {name!r} has no positions. Give it at least one.")
        return rows[:, 0] if self._is_image_mask(name) else rows

    def as_declared(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Undoes `tokens_first`. Any other input stays as it is."""
        if self._is_image_mask(name):
            return array[None]
        return np.moveaxis(array, 0, self.token_axes[name]) if name in self.token_axes else array

    def _checked_input(self, name: str, value: Any) -> Any:
        if callable(value):
            return value
        return self.tokens_first(name, value) if name in self.token_axes else self._copied(name, value)

    def _user_inputs(self, from_encoder: Mapping[str, Buffer]) -> list[str]:
        from_images = (IMAGES, IMAGE_MASK) if self.attends_to_images else ()
        return [name for name in self.inputs if name not in from_encoder and name not in from_images]

    def _is_image_mask(self, name: str) -> bool:
        return name == IMAGE_MASK and self.attends_to_images

    def _copied(self, name: str, value: Any) -> NDArray[Any]:
        return self._stage.conform(name, value).copy()

    def _missing(self, name: str) -> InputError:
        return InputError(
            f"The decoder needs the input {name!r}, {self._stage.inputs[name]}. "
            f"Pass it as model.sequence(..., inputs={{{name!r}: array or callback}})."
        )

    # What a pass gets and gives.

    def needs_single_tokens(self, conditioning: Conditioning) -> bool:
        """A callback answers for one token. If its input has no token axis, each token needs a pass of its own."""
        return any(callable(value) and name not in self.token_axes for name, value in conditioning.inputs.items())

    def has_token_rows(self, *names: str) -> bool:
        """Whether these outputs can be read from a pass over many tokens, of any number of sequences."""
        return self._per_token.issuperset(names)

    def first_pass_gives(self, outputs: Outputs | None) -> bool:
        """Whether a split export's graph for prompts has these outputs too."""
        if outputs is None:
            return True
        declared = self._first_pass.outputs if self._first_pass else {}
        return self.has_token_rows(*outputs.names) and all(name in declared for name in outputs.names)

    def host_inputs(self, chunk: Chunk) -> HostInputs:
        conditioning = chunk.conditioning
        inputs = {}
        for name, value in {**conditioning.inputs, **conditioning.token_inputs}.items():
            if self._is_image_mask(name):
                continue
            if callable(value):
                inputs[name] = self._ask_callback(name, value, chunk)
            elif name in self.token_axes:
                inputs[name] = self.as_declared(name, rows_at(value, chunk.start, chunk.end))
            else:
                inputs[name] = value
        if self.attends_to_images:
            no_image = np.zeros((1, 1), self._stage.inputs[IMAGE_MASK].dtype)
            mask = conditioning.token_inputs[IMAGE_MASK] if conditioning.images else no_image
            inputs[IMAGE_MASK] = rows_at(mask, chunk.start, chunk.end)[None]
        from_encoder = conditioning.encoder_output.tensors if conditioning.encoder_output else {}
        for name in self.token_axes:
            if name not in inputs and name not in from_encoder:
                raise self._missing(name)
        return inputs

    def device_inputs(self, conditioning: Conditioning) -> dict[str, Buffer]:
        """The inputs that already lie on the device."""
        inputs: dict[str, Buffer] = {}
        if conditioning.encoder_output:
            inputs |= conditioning.encoder_output.tensors
        if conditioning.adapter:
            inputs |= conditioning.adapter.inputs
        if self.attends_to_images:
            inputs[IMAGES] = self._stacked_features(conditioning.images)
        return inputs

    def single_token_output(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """An output of a pass over one token, without its batch and token axes. An axis declared as 1 is neither."""
        declared = self._stage.outputs[name].shape
        axes = [axis for axis, size in enumerate(array.shape[:3]) if size == 1 and (axis == 0 or declared[axis] != 1)]
        return array.squeeze(tuple(axes[:2]))

    def _ask_callback(self, name: str, callback: Callback, chunk: Chunk) -> NDArray[Any]:
        answers = []
        for position in range(chunk.start, chunk.end):
            history = chunk.history[: position + 1]
            history.flags.writeable = False
            answers.append(self._copied(name, callback(history)))
        axis = self.token_axes.get(name)
        if axis is None:
            return answers[0]
        wrong_sizes = {answer.shape[axis] for answer in answers} - {1}
        if wrong_sizes:
            raise InputError(f"The callback for {name!r} gave {min(wrong_sizes)} positions. Give the last token's.")
        return np.concatenate(answers, axis)

    def _stacked_features(self, images: tuple[ImageSpan, ...]) -> Buffer:
        """[1, images, rows, width]. With no image there is one of zeros, which the mask hides."""
        keys = [image.key for image in images]
        if self._last_stack is None or self._last_stack[0] != keys:
            device = self._stage.device
            features = [device.download(image.features) for image in images]
            blank = np.zeros(_smallest_shape(self._stage.inputs[IMAGES].shape[2:]))
            stack = self._stage.conform(IMAGES, np.stack(features or [blank])[None])
            self._last_stack = (keys, device.upload(stack))
        return self._last_stack[1]


def _smallest_shape(declared: tuple[int | str | None, ...]) -> list[int]:
    return [axis if isinstance(axis, int) else 1 for axis in declared]
