"""What can be appended to a sequence, and its checks."""

import reprlib
from collections import UserDict
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.core.context import Context
from genloop.errors import InputError
from genloop.executor.conditioning import IMAGE_MASK, Piece, Span

_BOOLS = {bool, np.bool_}
_REMEDIES = {"U": " Pass one str, or several to model.generate.", "f": " Of logits, append the argmax()."}  # by dtype


class Inputs(UserDict[str, NDArray[Any]]):
    """Named arrays for a model, to be inspected or edited before they are appended."""

    def __repr__(self) -> str:
        arrays = {name: np.asarray(value) for name, value in self.items()}
        rows = [("name", "shape", "dtype"), *((n, str(list(a.shape)), str(a.dtype)) for n, a in arrays.items())]
        names, shapes = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{name:<{names}}  {shape:<{shapes}}  {dtype}" for name, shape, dtype in rows)


Content = int | np.integer[Any] | str | Iterable[int] | NDArray[Any] | Mapping[str, Any] | Piece


def token_ids(value: Any, vocab_size: int) -> NDArray[np.int64]:
    """An id or a flat run of ids, in a new array. Each is checked before any narrowing could wrap it."""
    if isinstance(value, str | bytes | bytearray | set | frozenset | Mapping):
        raise InputError(f"Token ids must be integers in order, not {type(value).__name__} {reprlib.repr(value)}.")
    if isinstance(value, Iterable) and not hasattr(value, "__array__"):
        value = list(value)
    try:
        ids = np.atleast_1d(np.asarray(value))
    except ValueError as error:
        raise InputError(f"Token ids must be a flat list, not {reprlib.repr(value)}.") from error
    if ids.ndim != 1:
        raise InputError(f"Token ids must be 1-D, not of shape {list(ids.shape)}. Use a sequence for each row.")
    if isinstance(value, list | int) and all(type(n) is int for n in (value if isinstance(value, list) else [value])):
        ids = ids if ids.dtype.kind in "iu" else np.atleast_1d(np.array(value, object))  # too large for 64 bits
    elif ids.size and (ids.dtype.kind not in "iu" or (isinstance(value, list) and _BOOLS & set(map(type, value)))):
        if isinstance(ids[0], Mapping):
            raise InputError("Messages are not token ids. Apply the chat template with model.prepare(messages).")
        raise InputError(f"Token ids must be integers, not {reprlib.repr(value)}.{_REMEDIES.get(ids.dtype.kind, '')}")
    outside = np.flatnonzero((ids < 0) | (ids >= vocab_size))
    if outside.size:
        raise InputError(
            f"The token id {ids[outside[0]]} (at index {outside[0]}) is outside the vocabulary. "
            f"Ids run from 0 to {vocab_size - 1}."
        )
    return ids.astype(np.int64)


def piece_of_inputs(inputs: Mapping[str, Any], context: Context, fixed: Container[str] = ()) -> Piece:
    """The content of `Inputs`, or of what a transformers tokenizer or processor returns for one text.

    `fixed` names the inputs that the sequence was given for its whole life.
    """
    ports, spans = context.ports, list[Span]()
    if context.read_images:
        inputs, spans = context.read_images(inputs)
    if unknown := [name for name in inputs if name not in ("input_ids", "attention_mask", *ports.token_axes)]:
        raise InputError(f"This model takes no input {unknown[0]!r}. Remove it from the inputs.")
    for name in (name for name in inputs if name in fixed):
        raise InputError(f"This sequence has {name!r} from its inputs=. Pass it there or with the content, not both.")
    ids = _ids_of_inputs(inputs, context.vocab_size)
    rows = {name: ports.rows(name, inputs[name]) for name in ports.token_axes if name in inputs and len(ids)}
    for name in (name for name in rows if len(rows[name]) != len(ids)):
        raise InputError(f"{name} has {len(rows[name])} positions and input_ids has {len(ids)}. Edit them together.")
    if context.embedder:
        context.embedder.check(spans)
    if ports.sees_images and (spans or IMAGE_MASK in rows):
        rows[IMAGE_MASK] = _image_mask(rows.get(IMAGE_MASK), spans)
    return Piece(
        ids, tuple(replace(each, features=context.stage.device.holding(each.features)) for each in spans), rows
    )


def _image_mask(mask: NDArray[Any] | None, spans: list[Span]) -> NDArray[Any]:
    """A column for each image."""
    if mask is None or mask.shape[1] < len(spans) or mask[:, len(spans) :].any():
        width = "none" if mask is None else f"one of {mask.shape[1]} columns"
        raise InputError(
            f"There are {len(spans)} images, so {IMAGE_MASK} needs a column for each, and there is {width}."
        )
    if any(mask[: span.positions[0], index].any() for index, span in enumerate(spans)):
        raise InputError(f"{IMAGE_MASK} lets a token see a later image, which a rewind would take away. Clear that.")
    return mask[:, : len(spans)]


def _ids_of_inputs(inputs: Mapping[str, Any], vocab_size: int) -> NDArray[np.int64]:
    if "input_ids" not in inputs:
        raise InputError("The inputs have no 'input_ids'.")
    ids = inputs["input_ids"]
    try:
        shape, mask = np.shape(ids), np.asarray(inputs.get("attention_mask", 1))
    except ValueError as error:
        raise InputError("The inputs must hold one flat run of tokens. Use a sequence for each row.") from error
    if not np.all(mask == 1):
        raise InputError("The attention_mask has zeros. Sequences need no padding: leave those tokens out.")
    is_batch_of_one = len(shape) == 2 and shape[0] == 1
    return token_ids(ids[0] if is_batch_of_one else ids, vocab_size)
