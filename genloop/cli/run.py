"""`genloop run`: streams the answer to one prompt."""

import argparse
import math
import sys
import time
from typing import Any

import numpy as np

from genloop import arguments
from genloop.cli.generating import (
    NO_DRAFTER,
    chosen_drafter,
    generation_options,
    load_text_model,
    print_figures,
    print_stream,
)
from genloop.cli.inputs import read_images, read_json_flag, read_prompt, require_vision, template_options, user_content
from genloop.decoding.run import Stream
from genloop.errors import InputError
from genloop.model import Model, sequence_for_prompt
from genloop.sampling.sampler import log_normalizer
from genloop.sequence import Sequence, beam_search


def execute(args: argparse.Namespace) -> None:
    prompt = read_prompt(args)
    options = generation_options(args)
    templating = template_options(args)
    arguments.integer("--alternatives", args.alternatives, least=0)
    options["constraint"] = _constraint(args)
    names_drafter = args.draft and args.draft != NO_DRAFTER
    excludes_beams = names_drafter or args.alternatives or args.min_tokens or options["sampler"].temperature
    if args.beams is not None and excludes_beams:
        raise InputError("--beams does not go with --draft, --alternatives, --min-tokens or sampling. Leave those out.")
    if args.image and args.raw:
        raise InputError("--image needs the chat template, which gives an image its place. Leave out --raw.")
    images = read_images(args)
    model = load_text_model(args)
    if images:
        require_vision(model)
    if args.raw or not (images or model.has_chat_template):
        _refuse_template_flags(args)
        sequence = sequence_for_prompt(model, prompt)
    else:
        messages = [] if args.system is None else [{"role": "system", "content": args.system}]
        messages.append({"role": "user", "content": user_content(images, prompt)})
        if args.prefill:
            messages.append({"role": "assistant", "content": args.prefill})
            templating["continue_final_message"] = True
        started = time.perf_counter()
        sequence = model.sequence(model.prepare(messages, **templating))
        if images:  # they are encoded as they are appended, so the reply's figures leave this out
            print(f"[{len(images)} image(s) encoded in {time.perf_counter() - started:.2f} s]", file=sys.stderr)
    if args.beams is not None:
        shared = {name: options[name] for name in ("max_tokens", "stop", "constraint")}
        best = beam_search(sequence, args.beams, processors=options["sampler"].processors, **shared)[0]
        print(best.text)
        print_figures(best)
        return
    if names_drafter or not args.alternatives:  # those are read before each step, so a draft would save no pass
        options["drafter"] = chosen_drafter(args, model, sequence)
    stream = sequence.stream(**options)
    if args.alternatives:
        _print_alternatives(model, sequence, stream, args.alternatives)
    else:
        print_stream(stream)
        print_figures(stream.finish())


def _refuse_template_flags(args: argparse.Namespace) -> None:
    for name in ("system", "tools", "chat_template_kwargs", "prefill"):
        if getattr(args, name) is not None:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} needs a chat template, and none is applied here. Put the text in the prompt.")


def _constraint(args: argparse.Namespace) -> Any:
    if args.regex is None and args.json_schema is None:
        return None
    from genloop.sampling.constraints import JsonSchema, Regex

    if args.regex is not None:
        return Regex(args.regex)
    return JsonSchema(read_json_flag("--json-schema", args.json_schema))


def _print_alternatives(model: Model, sequence: Sequence, stream: Stream, count: int) -> None:
    """A line for each token: the choice, then the likeliest tokens, with the model's own probabilities."""

    def cell(token: Any, logprob: float) -> str:
        return f"{math.exp(logprob):6.1%} {model.decode([token], special=True)!r:<16}"

    while stream.result is None:
        logits = sequence.logits()
        step = next(stream)
        normalizer = log_normalizer(logits)
        likeliest = np.argsort(-logits, kind="stable")[:count]
        others = " ".join(cell(token, logits[token] - normalizer) for token in likeliest)
        print(f"{cell(step.token, step.logprob)} | {others}".rstrip(), flush=True)
