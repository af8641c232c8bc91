"""What the commands share: loading the model, the options of a generation, and printing its result."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from genloop.cli.main import load_options
from genloop.decoding.drafts import Drafter
from genloop.decoding.options import Options, named_options
from genloop.decoding.results import Generation
from genloop.decoding.run import Stream
from genloop.drafters import DraftModel, PromptLookup, SuffixDrafter
from genloop.errors import ModelError
from genloop.loader import load
from genloop.model import Model
from genloop.parts import takes_audio
from genloop.sequence import Sequence, context_of, state_of

BUILT_IN_DRAFTERS: dict[str, Callable[[], Drafter]] = {"suffix": SuffixDrafter, "lookup": PromptLookup}
NO_DRAFTER = "none"


def load_model(args: argparse.Namespace) -> Model:
    options: dict[str, Any] = load_options(args)
    return load(args.model, **options)


def load_text_model(args: argparse.Namespace) -> Model:
    model = load_model(args)
    if takes_audio(model.stages):
        raise ModelError(f"{args.model} is a speech model, so it takes no prompt. Use `genloop transcribe`.")
    return model


def drafter_named(name: str, **load_options: Any) -> Drafter:
    """`name` is one of `BUILT_IN_DRAFTERS`, or a model to load."""
    return BUILT_IN_DRAFTERS[name]() if name in BUILT_IN_DRAFTERS else DraftModel(load(name, **load_options))


def chosen_drafter(args: argparse.Namespace, model: Model, sequence: Sequence) -> Drafter | None:
    """What --draft names. Without that flag, a `SuffixDrafter` wherever a draft changes no bit of the logits."""
    if not args.draft:
        return SuffixDrafter() if context_of(sequence).is_invariant(state_of(sequence)) else None
    if args.draft == NO_DRAFTER:
        return None
    return drafter_named(args.draft, device=model.device, threads=args.threads)


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    """Checked here, so that a mistake is reported before a model is loaded."""
    options = named_options(vars(args))
    Options(**options)
    return options


def print_stream(stream: Stream) -> None:
    try:
        for step in stream:
            print(step.text, end="", flush=True)
    finally:
        print(flush=True)


def print_figures(result: Generation) -> None:
    stats = result.stats
    drafts = f"{stats.accepted} of {stats.drafted} drafted tokens kept; " if stats.drafted else ""
    print(
        f"[{stats.prompt_tokens} prompt tokens in {stats.first_token_seconds:.2f} s; {stats.new_tokens} new tokens at "
        f"{stats.tokens_per_second:.0f} a second; {drafts}finished by {result.finish_reason}]",
        file=sys.stderr,
    )
