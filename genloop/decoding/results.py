"""What generating returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["eos", "stop", "length", "context"]


@dataclass(frozen=True, slots=True)
class Step:
    """One kept token. `text` is what has become final with it: perhaps nothing, perhaps earlier tokens' text too."""

    token: int
    text: str
    logprob: float


@dataclass(slots=True)
class Stats:
    prompt_tokens: int = 0  # computed before the first new token; cached ones do not count
    new_tokens: int = 0
    passes: int = 0  # of the decoder, the prompt's too
    drafted: int = 0  # tokens that a drafter proposed and a pass checked
    accepted: int = 0  # those of them that the sampler picked too
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0  # for the tokens after the first, less the time that a stream's reader took

    @property
    def tokens_per_second(self) -> float:
        return (self.new_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0


@dataclass(frozen=True, slots=True)
class Generation:
    """`tokens` is all that the call appended. `text` leaves out an end token, a stop id or a stop string."""

    text: str
    tokens: tuple[int, ...]
    logprobs: tuple[float, ...]
    finish_reason: FinishReason
    stats: Stats = field(compare=False)
    parsed: Any = None  # under a constraint, the whole value once it is finished
    score: float | None = None  # of a beam
