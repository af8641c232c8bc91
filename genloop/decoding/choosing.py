"""Has a sampler choose on a sequence: on which device, what its failure says, and the single step of `seq.sample`."""

from collections.abc import Callable
from typing import Any, cast

from genloop import arguments
from genloop.arrays import Tokens
from genloop.core.context import Context
from genloop.core.logits import next_logits
from genloop.core.state import SequenceState
from genloop.errors import GenloopError, InputError
from genloop.runtime.device import Device, Rows
from genloop.sampling.bitmask import Bitmask
from genloop.sampling.sampler import (
    Chooser,
    Journal,
    checked_token,
    current_step,
    greedy,
    host_row,
    leave_step,
    pick_on_host,
    undo_step,
)
from genloop.sampling.stateful import AnySampler, StatefulSampler, StatefulStep


def picker_for(device: Device) -> Callable[[Chooser | None, Tokens, Rows, Bitmask | None], tuple[int, float]]:
    if not device.samples:
        return pick_on_host
    from genloop.sampling.cuda_picker import CudaPicker

    return CudaPicker(cast(Any, device)).pick


def note_failure(error: Exception, sampler: AnySampler | None, state: SequenceState) -> None:
    """Says where an error from a user's code came from. It keeps its type, so that its author can catch it."""
    if sampler is not None and not isinstance(error, GenloopError):
        name = getattr(sampler, "__name__", None) or arguments.abridged(sampler)
        error.add_note(f"The sampler {name} raised this. The sequence keeps its {state.length} tokens, and can go on.")


def sample(context: Context, state: SequenceState, sampler: AnySampler | None, logits: Any) -> int:
    """Chooses a token and appends it. If that fails or is interrupted, the sequence and the sampler are as before."""
    context.require_open(state)
    state.require_room(1)
    row = next_logits(context, state) if logits is None else _given_row(logits, context.vocab_size)
    chooser = StatefulStep(sampler, state) if isinstance(sampler, StatefulSampler) else sampler
    length = state.length
    version = state.version
    opened = state.open_constraint
    outer_journal = current_step.journal
    journal: Journal = {}
    is_chosen = False
    try:
        current_step.journal = journal
        if logits is None and context.device.samples:
            token, _ = picker_for(context.device)(chooser, state.history(), row, None)
        else:
            token = checked_token((greedy if chooser is None else chooser)(state.history(), row.copy()), len(row))
        leave_step(journal, outer_journal)
        context.require_open(state)
        if state.version != version:
            raise InputError("The sampler changed the sequence that it was choosing for. Have it work on seq.fork().")
        is_chosen = True
        state.append(token)
        if isinstance(chooser, StatefulStep):
            chooser.keep_state()
        return token
    except BaseException as error:
        undo_step(journal, outer_journal)
        if is_chosen:
            state.truncate(length)
            state.open_constraint = opened
        elif isinstance(error, Exception):
            note_failure(error, sampler, state)
        raise


def _given_row(logits: Any, vocab_size: int) -> Rows:
    row = host_row(logits)
    if len(row) != vocab_size:
        raise InputError(f"logits must have one value for each of the {vocab_size} tokens, not {len(row)} values.")
    return row
