"""The decoder's inputs and outputs beyond those of a plain pass: checking what users give, and feeding it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop import arguments
from genloop.errors import InputError
from genloop.executor.conditioning import IMAGE_MASK, IMAGES, Callback, Given, Span, continued
from genloop.loading.decoder import Decoder
from genloop.runtime.device import Buffer


class Ports:
    def __init__(self, decoder: Decoder) -> None:
        stage, names = decoder.stage, decoder.manifest.names
        self._stage = stage
        usual = {names.ids, names.embeds, names.mask, names.positions, names.logits}
        usual |= {name for pair in names.cache + names.states for name in pair}
        self.inputs = [name for name in stage.inputs if name not in usual and not name.startswith("genloop.")]
        self.outputs = [name for name in stage.outputs if name not in usual]
        tokens = (stage.inputs.get(names.ids) or stage.inputs[names.embeds]).shape[1]
        self.token_axes = {
            name: stage.inputs[name].shape.index(tokens)
            for name in self.inputs
            if isinstance(tokens, str) and tokens in stage.inputs[name].shape
        }
        self.sees_images = {IMAGES, IMAGE_MASK} <= set(self.inputs)
        if self.sees_images:
            self.token_axes[IMAGE_MASK] = 1
        self._images: tuple[list[str], Buffer] | None = None

    def checked_outputs(self, names: Any) -> tuple[str, ...]:
        for name in (wanted := [names] if isinstance(names, str) else arguments.items("outputs", names, "names")):
            if name not in self.outputs:
                others = ", ".join(self.outputs) or "it has none"
                raise InputError(f"The decoder has no further output {name!r}. Choose from these: {others}.")
        return tuple(wanted)

    def checked_inputs(self, inputs: Any, supplied: Mapping[str, Buffer]) -> dict[str, NDArray[Any] | Callback]:
        """Arrays are copied. Those with an axis of tokens become rows, which may also come with the content."""
        if not isinstance(inputs, Mapping):
            raise InputError(f"inputs must be a dict of arrays or callbacks, not {type(inputs).__name__}.")
        free = self._free(supplied)
        for name in inputs.keys() - set(free):
            raise InputError(f"The decoder has no further input {name!r}. It takes: {', '.join(free) or 'none'}.")
        for name in (name for name in free if name not in inputs and name not in self.token_axes):
            raise self._missing(name)
        return {
            name: value
            if callable(value)
            else self.rows(name, value)
            if name in self.token_axes
            else self._own(name, value)
            for name, value in inputs.items()
        }

    def blanks(self) -> dict[str, NDArray[Any] | Callback]:
        """Inputs of the right shapes, for trying the decoder out."""
        specs = (self._stage.inputs[name] for name in self._free({}))
        shapes = {spec: [axis if isinstance(axis, int) else 1 for axis in spec.shape] for spec in specs}
        return self.checked_inputs({spec.name: np.ones(shape, spec.dtype) for spec, shape in shapes.items()}, {})

    def _free(self, supplied: Mapping[str, Buffer]) -> list[str]:
        ours = (IMAGES, IMAGE_MASK) if self.sees_images else ()
        return [name for name in self.inputs if name not in supplied and name not in ours]

    def rows(self, name: str, value: Any) -> NDArray[Any]:
        """A per-token input, with its tokens first."""
        rows = np.moveaxis(self._own(name, value), self.token_axes[name], 0)
        if name == IMAGE_MASK and self.sees_images and rows.shape[1] != 1:
            raise InputError(f"{name} is for {rows.shape[1]} texts. Give it one: [1, tokens, images].")
        if not len(rows):
            raise InputError(f"The input {name!r} has no positions. Give it at least one.")
        return rows[:, 0] if name == IMAGE_MASK and self.sees_images else rows

    def declared(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """Undoes `rows`, for an input that has them."""
        if name == IMAGE_MASK and self.sees_images:
            return array[None]
        return np.moveaxis(array, 0, self.token_axes[name]) if name in self.token_axes else array

    def _own(self, name: str, value: Any) -> NDArray[Any]:
        return self._stage.conform(name, value).copy()

    def _missing(self, name: str) -> InputError:
        return InputError(
            f"The decoder needs the input {name!r}, {self._stage.inputs[name]}. "
            f"Pass it as model.sequence(..., inputs={{{name!r}: array or callback}})."
        )

    def steps_singly(self, given: Given) -> bool:
        """A callback speaks of one token. Without an axis to join its answers on, each needs a pass."""
        return any(callable(value) and name not in self.token_axes for name, value in given.inputs.items())

    def feeds(self, given: Given, tokens: NDArray[np.int64], start: int) -> dict[str, NDArray[Any]]:
        """The host inputs of a pass over `tokens[start:]`."""
        feeds, end = {}, len(tokens)
        for name, value in {**given.inputs, **given.rows}.items():
            axis = self.token_axes.get(name)
            if self.sees_images and name == IMAGE_MASK:
                continue
            if callable(value):
                answers = [self._own(name, value(_read_only(tokens[:n]))) for n in range(start + 1, end + 1)]
                if axis is not None and (wrong := {answer.shape[axis] for answer in answers} - {1}):
                    raise InputError(f"The callback for {name!r} gave {min(wrong)} positions. Give the last token's.")
                feeds[name] = answers[0] if axis is None else np.concatenate(answers, axis)
            else:
                feeds[name] = value if axis is None else self.declared(name, continued(value, start, end))
        if self.sees_images:
            mask = given.rows[IMAGE_MASK] if given.spans else np.zeros((1, 1), self._stage.inputs[IMAGE_MASK].dtype)
            feeds[IMAGE_MASK] = continued(mask, start, end)[None]
        supplied = given.encoded.outputs if given.encoded else {}
        for name in (name for name in self.token_axes if name not in feeds and name not in supplied):
            raise self._missing(name)
        return feeds

    def held(self, given: Given) -> dict[str, Buffer]:
        """The inputs that lie on the device."""
        held = {**(given.encoded.outputs if given.encoded else {}), **(given.adapter.inputs if given.adapter else {})}
        return held | {IMAGES: self._stacked(given.spans)} if self.sees_images else held

    def _stacked(self, spans: tuple[Span, ...]) -> Buffer:
        keys, device = [span.key for span in spans], self._stage.device
        if self._images is None or self._images[0] != keys:
            blank = np.zeros([axis if isinstance(axis, int) else 1 for axis in self._stage.inputs[IMAGES].shape[2:]])
            features = np.stack([device.download(span.features) for span in spans] or [blank])
            self._images = keys, device.upload(self._stage.conform(IMAGES, features[None]))
        return self._images[1]

    def at_token(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        """An output of a pass over one token, without its batch and token axes."""
        declared = self._stage.outputs[name].shape
        free = [axis for axis, size in enumerate(array.shape[:3]) if size == 1 and (not axis or declared[axis] != 1)]
        return array.squeeze(tuple(free[:2]))


def _read_only(tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    tokens.flags.writeable = False
    return tokens
