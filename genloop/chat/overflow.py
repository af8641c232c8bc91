"""What the model is shown of a chat that has outgrown its budget. The chat's own messages stay whole."""

import bisect
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from genloop.errors import InputError
from genloop.text.messages import Message, copied, role_of

Overflow = Literal["error", "drop_oldest"] | Callable[[list[Message]], list[Message]]
Measure = Callable[["Excerpt"], float]  # how long a prompt is with that excerpt


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Shows other messages in place of a chat's first ones. It is kept from turn to turn, and so is the cache."""

    replaced: list[Message] = field(default_factory=list)  # copies, to tell when they have been edited
    shown: list[Message] = field(default_factory=list)

    def applies_to(self, messages: list[Message]) -> bool:
        count = len(self.replaced)
        return len(messages) > count and _same(messages[:count], self.replaced)

    def of(self, messages: list[Message]) -> list[Message]:
        return [*self.shown, *messages[len(self.replaced) :]]


WHOLE = Excerpt()


def checked_overflow(overflow: Overflow) -> Overflow:
    if not callable(overflow) and not (isinstance(overflow, str) and overflow in ("error", "drop_oldest")):
        raise InputError(
            f"overflow must be 'error', 'drop_oldest' or a callable (messages) -> fewer messages, "
            f"not {reprlib.repr(overflow)}."
        )
    return overflow


def shortened(overflow: Overflow, messages: list[Message], excerpt: Excerpt, measure: Measure, limit: int) -> Excerpt:
    """For an `excerpt` that is longer than `limit`: one that is not, or else the shortest that there is."""
    if callable(overflow):
        return _shortened_by(overflow, messages, excerpt, measure, limit)
    starts = turn_starts(messages, after=len(excerpt.replaced)) if overflow == "drop_oldest" else []
    if not starts:
        return excerpt
    # Dropping a turn invalidates the cache of all later ones. Freeing half of the room makes that rare.
    target = (measure(from_turn(messages, starts[-1])) + limit) / 2
    return from_turn(messages, starts[first_within(messages, starts[:-1], measure, target)])


def turn_starts(messages: list[Message], after: int = 0) -> list[int]:
    """The indices at which `from_turn` would drop something. A turn is a user's message and all that answers it."""
    first = max(after, _system_count(messages)) + 1
    return [index for index in range(first, len(messages)) if role_of(messages[index]) == "user"]


def from_turn(messages: list[Message], start: int) -> Excerpt:
    """The system message, and then `messages[start:]`."""
    return Excerpt(copied(messages[:start]), copied(messages[: _system_count(messages)]))


def first_within(messages: list[Message], starts: list[int], measure: Measure, target: float) -> int:
    """How many of the `starts` give an excerpt that is longer than `target`."""
    return bisect.bisect_left(starts, True, key=lambda start: measure(from_turn(messages, start)) <= target)


def _system_count(messages: list[Message]) -> int:
    others = (index for index, message in enumerate(messages) if role_of(message) not in ("system", "developer"))
    return next(others, len(messages))


def _shortened_by(
    shorten: Callable[[list[Message]], list[Message]],
    messages: list[Message],
    excerpt: Excerpt,
    measure: Measure,
    limit: int,
) -> Excerpt:
    """Asks again for as long as the answer is too long, and shorter than the last."""
    length = measure(excerpt)
    while length > limit:
        before = excerpt.of(messages)
        shown = shorten(copied(before))
        if not isinstance(shown, list) or not shown:
            raise InputError(f"overflow must return a list of at least one message, not {reprlib.repr(shown)}.")
        unchanged = 0  # at the end
        while unchanged < min(len(shown), len(messages)) and _same(shown[-1 - unchanged], messages[-1 - unchanged]):
            unchanged += 1
        proposed = Excerpt(copied(messages[: len(messages) - unchanged]), copied(shown[: len(shown) - unchanged]))
        proposed_length = measure(proposed)
        if (proposed_length, len(shown)) >= (length, len(before)):
            break
        excerpt = proposed
        length = proposed_length
    return excerpt


def _same(first: object, second: object) -> bool:
    try:
        return first == second
    except ValueError:  # they hold different arrays as images
        return False
