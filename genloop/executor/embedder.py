"""Runs the embedding stage before each pass of a decoder that takes embeddings. Its result never leaves the device."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from genloop.errors import InputError
from genloop.executor.conditioning import ImageSpan
from genloop.executor.passes import Chunk
from genloop.manifest import FEATURE_ROWS, FEATURES, TensorNames
from genloop.runtime.device import Buffer
from genloop.runtime.stage import Binding, Stage

_KEPT_TOKENS = 32  # buffers for more are freed after their pass


class Embedder:
    """The stage looks each token up, or takes a row of an image's features in its place."""

    def __init__(self, stage: Stage, decoder: Stage, names: TensorNames) -> None:
        self._stage = stage
        self._names = names
        self._binding = Binding(stage, stage.device)
        self._width = self._declared_width(decoder) or self._measured_width()
        self._no_features = stage.device.upload(np.zeros((1, self._width), np.float32))
        self._outputs: dict[tuple[int, ...], Buffer] = {}  # by the shape of the ids

    def _declared_width(self, decoder: Stage) -> int:
        for specs in (decoder.inputs, self._stage.outputs):
            width = specs[self._names.embeds].shape[-1]
            if isinstance(width, int):
                return width
        return 0

    def _measured_width(self) -> int:
        probe = {self._names.ids: np.array([[0]]), FEATURES: np.zeros((1, 1)), FEATURE_ROWS: np.array([[-1]])}
        return int(self._stage.run(probe)[self._names.embeds].shape[-1])

    def check_width(self, images: Iterable[ImageSpan]) -> None:
        for image in images:
            if image.features.shape[-1] != self._width:
                raise InputError(
                    f"The vision stage's features are {image.features.shape[-1]} wide, and the decoder's embeddings "
                    f"{self._width}. Use stages of one export."
                )

    def run(self, ids: NDArray[np.int64], chunks: list[Chunk], offsets: list[int]) -> Buffer:
        """From ids [batch, tokens] to embeddings [batch, tokens, width], which the next call may overwrite.

        `offsets` has each chunk's flat index in `ids`. A pass holds the features of at most one image.
        """
        features = self._no_features
        feature_rows = np.full(ids.shape, -1, np.int64)
        for chunk, offset in zip(chunks, offsets, strict=True):
            for image, rows in chunk.images:
                features = image.features
                feature_rows.flat[image.positions[rows.start : rows.stop] - chunk.start + offset] = rows
        if features is not self._no_features:
            ids = np.where(feature_rows < 0, ids, 0)  # an image token's id may lie outside the table
        output = self._output_for(ids)
        if self._binding.attached.get(self._names.embeds) is not output:
            self._binding.attach_output(self._names.embeds, output)
        self._binding.attach_held(FEATURES, features)
        self._binding.run({self._names.ids: ids, FEATURE_ROWS: feature_rows})
        return output

    def _output_for(self, ids: NDArray[np.int64]) -> Buffer:
        output = self._outputs.get(ids.shape)
        if output is None:
            output = self._stage.device.empty((*ids.shape, self._width), self._stage.outputs[self._names.embeds].dtype)
            if ids.size <= _KEPT_TOKENS:
                self._outputs[ids.shape] = output
        return output
