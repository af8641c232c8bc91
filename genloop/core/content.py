"""Checks and encodes what users append to a sequence: ids, text, or named arrays with images."""

import dataclasses
import reprlib
from collections import UserDict
from collections.abc import Container, Iterable, Mapping, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genloop.arrays import Tokens, shared_length
from genloop.core.context import Context
from genloop.core.state import CheckedContent, SequenceState
from genloop.errors import ContextLengthError, InputError
from genloop.executor.conditioning import IMAGE_MASK, ImageSpan

Content = int | np.integer[Any] | str | Iterable[int] | NDArray[Any] | Mapping[str, Any]

_BOOLS = {bool, np.bool_}
_REMEDIES = {"U": " Pass one str, or several to model.generate.", "f": " Of logits, append the argmax()."}  # by dtype


class Inputs(UserDict[str, NDArray[Any]]):
    """Named arrays for a model, to be inspected or edited before they are appended."""

    def __repr__(self) -> str:
        rows = [("name", "shape", "dtype")]
        for name, value in self.items():
            array = np.asarray(value)
            rows.append((name, str(list(array.shape)), str(array.dtype)))
        name_width = max(len(row[0]) for row in rows)
        shape_width = max(len(row[1]) for row in rows)
        return "\n".join(f"{name:<{name_width}}  {shape:<{shape_width}}  {dtype}" for name, shape, dtype in rows)


def checked_content(context: Context, state: SequenceState, content: Content) -> CheckedContent:
    """`content` as it would continue that state, which stays as it is."""
    if isinstance(content, Mapping):
        return content_of_inputs(context, content, state.conditioning.inputs)
    if isinstance(content, str):
        context.tokenizer.refuse_oversize(content, context.max_length)
        content = context.tokenizer.encode_after(state.history(), content)
    elif isinstance(content, Sized) and getattr(content, "ndim", 1) == 1 and not _are_floats(content):
        state.require_room(len(content))  # before a huge list is converted
    return CheckedContent(token_ids(content, context.vocab_size))


def token_ids(value: Any, vocab_size: int) -> Tokens:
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

    has_integer_dtype = ids.dtype.kind in "iu"
    members = value if isinstance(value, list) else [value]
    if all(type(member) is int for member in members):
        if not has_integer_dtype:  # too large for 64 bits
            ids = np.array(members, object)
    elif ids.size and (not has_integer_dtype or _BOOLS & set(map(type, members))):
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


def content_of_inputs(context: Context, inputs: Mapping[str, Any], fixed: Container[str] = ()) -> CheckedContent:
    """The content of `Inputs`, or of what a transformers tokenizer or processor returns for one text.

    Its images are encoded now. `fixed` names the inputs that the sequence was given for its whole life.
    """
    io = context.io
    images: list[ImageSpan] = []
    if context.encode_images:
        inputs, images = context.encode_images(inputs)
    for name in inputs:
        if name not in ("input_ids", "attention_mask", *io.token_axes):
            raise InputError(f"This model takes no input {name!r}. Remove it from the inputs.")
    for name in inputs:
        if name in fixed:
            raise InputError(
                f"This sequence has {name!r} from its inputs=. Pass it there or with the content, not both."
            )
    ids = _ids_of_inputs(inputs, context.vocab_size)
    token_inputs = {name: io.tokens_first(name, inputs[name]) for name in io.token_axes if name in inputs and len(ids)}
    for name, rows in token_inputs.items():
        if len(rows) != len(ids):
            raise InputError(f"{name} has {len(rows)} positions and input_ids has {len(ids)}. Edit them together.")
    if context.embedder:
        context.embedder.check_width(images)
    if io.attends_to_images and (images or IMAGE_MASK in token_inputs):
        token_inputs[IMAGE_MASK] = _image_mask(token_inputs.get(IMAGE_MASK), images)
    device = context.decoder.stage.device
    on_device = tuple(dataclasses.replace(image, features=device.holding(image.features)) for image in images)
    return CheckedContent(ids, on_device, token_inputs)


def _are_floats(content: object) -> bool:
    """Such as logits that were appended by mistake, for which an error about the length would mislead."""
    return isinstance(content, np.ndarray) and content.dtype.kind == "f"


def _image_mask(mask: NDArray[Any] | None, images: list[ImageSpan]) -> NDArray[Any]:
    """[tokens, images], without any further columns of zeros."""
    if mask is None or mask.shape[1] < len(images) or mask[:, len(images) :].any():
        width = "none" if mask is None else f"one of {mask.shape[1]} columns"
        raise InputError(
            f"There are {len(images)} images, so {IMAGE_MASK} needs a column for each, and there is {width}."
        )
    if any(mask[: image.positions[0], column].any() for column, image in enumerate(images)):
        raise InputError(f"{IMAGE_MASK} lets a token see a later image, which a rewind would take away. Clear that.")
    return mask[:, : len(images)]


def _ids_of_inputs(inputs: Mapping[str, Any], vocab_size: int) -> Tokens:
    if "input_ids" not in inputs:
        raise InputError("The inputs have no 'input_ids'.")
    ids = inputs["input_ids"]
    try:
        shape = np.shape(ids)
        mask = np.asarray(inputs.get("attention_mask", 1))
    except ValueError as error:
        raise InputError("The inputs must hold one flat run of tokens. Use a sequence for each row.") from error
    if not np.all(mask == 1):
        raise InputError("The attention_mask has zeros. Sequences need no padding: leave those tokens out.")
    is_batch_of_one = len(shape) == 2 and shape[0] == 1
    return token_ids(ids[0] if is_batch_of_one else ids, vocab_size)


def set_tokens(context: Context, state: SequenceState, tokens: Any) -> None:
    """Keeps the beginning that the state has in common with these ids, with its cache and its images."""
    limit = context.max_length
    is_too_long = isinstance(tokens, list | tuple) and len(tokens) > limit  # told before a huge list is converted
    ids = tokens if is_too_long else token_ids(tokens, context.vocab_size)
    if len(ids) > limit:
        raise ContextLengthError(f"{len(ids)} tokens exceed the context length of {limit}. Pass fewer.")
    try:
        _replace_tail(state, ids)
    except BaseException:  # an interrupt must not leave it with only the common beginning
        _replace_tail(state, ids)
        raise


def _replace_tail(state: SequenceState, ids: Tokens) -> None:
    shared = shared_length(state.history(), ids)
    if shared < state.length:
        state.truncate(shared)
    state.extend(CheckedContent(ids[shared:]))
