"""The options of one generation, checked before anything changes."""

import copy
import reprlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from genloop import arguments
from genloop.decoding.drafts import MAX_DRAFT, Accept, AnyDrafter
from genloop.errors import InputError
from genloop.sampling.processors import RepetitionPenalty
from genloop.sampling.sampler import Sampler
from genloop.sampling.stateful import AnySampler, StatefulSampler
from genloop.text.stops import Stop, Stops

if TYPE_CHECKING:
    from genloop.sampling.constraints import Constraint


class SharedOptions(TypedDict, total=False):
    """What every call that generates takes as keywords. `Sequence.generate` says what they mean."""

    min_tokens: int
    stop: Stop | Iterable[Stop]
    constraint: "Constraint | None"
    drafter: AnyDrafter | None
    draft_tokens: int | None
    accept: Accept
    top_logprobs: int


class SequenceOptions(SharedOptions, total=False):
    """For a call that spells out `max_tokens`."""

    sampler: AnySampler | None


class GenerationOptions(SequenceOptions, total=False):
    """All the options of one generation, for `**options: Unpack[GenerationOptions]`."""

    max_tokens: int


class BatchOptions(SharedOptions, total=False):
    """For a call that spells out `sampler`."""

    max_tokens: int


class Options:
    @arguments.explains_options
    def __init__(
        self,
        *,
        max_tokens: int = 256,
        min_tokens: int = 0,
        sampler: AnySampler | None = None,
        stop: Stop | Iterable[Stop] = (),
        constraint: "Constraint | None" = None,
        drafter: AnyDrafter | None = None,
        draft_tokens: int | None = None,
        accept: Accept = "match",
        top_logprobs: int = 0,
    ) -> None:
        self.max_tokens = arguments.integer("max_tokens", max_tokens, least=0)
        self.min_tokens = arguments.integer("min_tokens", min_tokens, least=0)
        if self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens ({min_tokens}) is above max_tokens ({max_tokens}). Raise max_tokens.")
        self.sampler = checked_sampler(sampler)
        if constraint is not None and (isinstance(constraint, type) or not hasattr(constraint, "matcher")):
            raise InputError(
                f"constraint must be a JsonSchema, Regex, Choice or Grammar, not {reprlib.repr(constraint)}. "
                "Wrap it, as in genloop.JsonSchema(schema)."
            )
        if draft_tokens is not None and (
            drafter is None or arguments.integer("draft_tokens", draft_tokens, least=0) > MAX_DRAFT
        ):
            raise InputError(f"draft_tokens needs a drafter, and must be at most {MAX_DRAFT}.")
        self.top_logprobs = arguments.integer("top_logprobs", top_logprobs, least=0)
        self.constraint = constraint
        self.drafter = None if drafter is None else _checked_drafter("drafter", drafter)
        self.draft_tokens = None if draft_tokens is None else int(draft_tokens)
        self.accept = _checked_accept(accept, drafter)
        self.stops = Stops(stop)
        self.max_length: int | None = None  # of the whole sequence, where a chat has a smaller budget than the model
        self.is_inside_character = False  # set by a chat whose reply holds the first bytes of one, and has not shown it

    def for_prompt(self, index: int, sampler: AnySampler | None = None) -> "Options":
        """For one prompt of a batch, which gets `sampler` or else its own random numbers."""
        own = copy.copy(self)
        if sampler is not None:
            own.sampler = checked_sampler(sampler)
        elif isinstance(self.sampler, Sampler | StatefulSampler):
            own.sampler = self.sampler.spawn(index)
        if hasattr(self.drafter, "__copy__") and not callable(getattr(self.drafter, "spawn", None)):
            own.drafter = copy.copy(self.drafter)  # a drafter that follows a history serves one prompt best
        return own

    def for_request(self) -> "Options":
        """For a generation that runs beside others. If its drafter can spawn, it gets one of its own."""
        spawn = getattr(self.drafter, "spawn", None)
        if not callable(spawn):
            return self
        own = copy.copy(self)
        own.drafter = _checked_drafter(f"What {type(self.drafter).__name__}.spawn returns", spawn())
        return own


def checked_sampler(sampler: Any) -> AnySampler | None:
    _refuse_class("sampler", sampler)
    if sampler is None or isinstance(sampler, StatefulSampler) or callable(sampler):
        checked: AnySampler | None = sampler
        return checked
    advice = ""
    if isinstance(sampler, list | tuple):
        advice = " Only model.generate takes a list, with a sampler for each prompt."
    elif hasattr(sampler, "choose"):
        advice = " Derive its class from genloop.StatefulSampler."
    raise InputError(
        "sampler must be a callable (tokens, logits) -> id, such as Sampler(), or a StatefulSampler, "
        f"not {arguments.abridged(sampler)}.{advice}"
    )


def _checked_drafter(name: str, drafter: Any) -> AnyDrafter:
    _refuse_class(name, drafter)
    if not callable(drafter) and not callable(getattr(drafter, "propose", None)):
        raise InputError(
            f"{name} must be a function (tokens, limit), or have .propose(tokens, limit) as SuffixDrafter() and "
            f"DraftModel(model) have, not be {arguments.abridged(drafter)}."
        )
    checked: AnyDrafter = drafter
    return checked


def _checked_accept(accept: Accept, drafter: AnyDrafter | None) -> Accept:
    _refuse_class("accept", accept)
    if not callable(accept) and not (isinstance(accept, str) and accept in ("match", "rejection")):
        raise InputError(
            'accept must be "match", "rejection" or a function (draft, probs, rng) -> (nodes, token), '
            f"not {arguments.abridged(accept)}."
        )
    if drafter is None and accept != "match":
        raise InputError("accept judges drafts, so it needs a drafter. Pass drafter=, or leave accept out.")
    return accept


def _refuse_class(name: str, given: object) -> None:
    if isinstance(given, type):
        raise InputError(f"{name} must be an object, not a class. Write {given.__name__}(...).")


def named_options(settings: Mapping[str, Any], stream: int | None = None) -> dict[str, Any]:
    """`generate`'s options from the flat names of the command line and batch files. `stream` goes to `Sampler.spawn`.

    Decoding is greedy unless a temperature, a filter or a seed is given.
    """
    given = {name: value for name, value in settings.items() if value is not None}
    filters = {name: given[name] for name in ("top_k", "top_p", "min_p", "seed") if name in given}
    processors = [RepetitionPenalty(given["repetition_penalty"])] if "repetition_penalty" in given else []
    temperature = given.get("temperature", 1.0 if filters else 0.0)
    sampler = Sampler(temperature, processors=processors, **filters)
    limits = {name: given[name] for name in ("max_tokens", "min_tokens", "stop") if name in given}
    return limits | {"sampler": sampler if stream is None else sampler.spawn(stream)}
