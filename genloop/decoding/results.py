"""What generating returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from genloop import arguments

FinishReason = Literal["eos", "stop", "length", "context", "cancelled"]


@dataclass(frozen=True, slots=True)
class Step:
    """One kept token. `text` is what has become final with it: perhaps nothing, perhaps earlier tokens' text too."""

    token: int
    text: str
    logprob: float
    top_logprobs: dict[int, float] = field(default_factory=dict, hash=False)  # by id, likeliest first

    def __repr__(self) -> str:
        top = f", {len(self.top_logprobs)} top_logprobs" if self.top_logprobs else ""
        return f"Step(token={self.token}, text={self.text!r}, logprob={self.logprob:.4g}{top})"


@dataclass(slots=True)
class Stats:
    prompt_tokens: int = 0  # computed before the first new token; cached ones do not count
    new_tokens: int = 0
    passes: int = 0  # of the decoder, the prompt's too
    drafted: int = 0  # tokens that a drafter proposed and a pass checked
    accepted: int = 0  # those of them that were kept
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0  # for the tokens after the first, less the time that a stream's reader took
    draft_seconds: float = 0.0  # the part of those two times that the drafter took
    drafted_by_depth: list[int] = field(default_factory=list)  # index 0 is for the first token of a chain
    accepted_by_depth: list[int] = field(default_factory=list)  # as long as that

    def __repr__(self) -> str:
        drafts = f", {self.accepted} of {self.drafted} drafted accepted" if self.drafted else ""
        return (
            f"<Stats: {self.prompt_tokens} prompt and {self.new_tokens} new tokens in {self.passes} passes{drafts}; "
            f"the first after {self.first_token_seconds:.3f} s, then {self.tokens_per_second:.1f} a second>"
        )

    @property
    def tokens_per_second(self) -> float:
        return (self.new_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True)
class Generation:
    """`tokens` is all that the call appended. `text` leaves out an end token, a stop id or a stop string."""

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish_reason: FinishReason
    stats: Stats = field(compare=False)
    parsed: Any = None  # under a constraint, the whole value once it is finished
    score: float | None = None  # of a beam
    top_logprobs: list[dict[int, float]] = field(default_factory=list, hash=False)  # each step's, if asked for

    def __repr__(self) -> str:
        score = "" if self.score is None else f", score {self.score:.4g}"
        text = arguments.abridged(self.text)
        return f"<Generation of {len(self.tokens)} tokens, {self.finish_reason}{score}: {text}>"

    def _repr_html_(self) -> str:
        """What a notebook shows."""
        from genloop.decoding.notebook import as_html

        spellings = vars(self).get("_spellings", {})
        return as_html(self.tokens, self.logprobs, self.top_logprobs, spellings, self.finish_reason)


def note_spellings(generation: Generation, token_bytes: Callable[[int], bytes]) -> None:
    """Gives it its tokens' bytes for a notebook. They are no field, so `asdict` still gives what JSON can hold."""
    ids = set(generation.tokens).union(*generation.top_logprobs)
    vars(generation)["_spellings"] = {token: token_bytes(token) for token in ids}
