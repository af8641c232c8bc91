"""`genloop run`"""

import argparse
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from genloop import arguments
from genloop.cli.generating import drafter_named, generation_options, load_text_model, print_figures, print_stream
from genloop.cli.images import read_images, require_vision, user_content
from genloop.decoding.beams import beam_search
from genloop.decoding.stream import Stream
from genloop.errors import InputError
from genloop.files import decode_text
from genloop.logprobs import log_normalizer
from genloop.model import Model
from genloop.sequence import Sequence

MAX_PROMPT_BYTES = 64 << 20


def execute(args: argparse.Namespace) -> None:
    prompt, options = _prompt(args), generation_options(args)
    arguments.integer("--alternatives", args.alternatives, least=0)
    options["constraint"] = _constraint(args)
    if args.beams is not None and (
        args.draft or args.alternatives or args.min_tokens or options["sampler"].temperature
    ):
        raise InputError("--beams does not go with --draft, --alternatives, --min-tokens or sampling. Leave those out.")
    if args.image and args.raw:
        raise InputError("--image needs the chat template, which gives an image its place. Leave out --raw.")
    images = read_images(args)
    model = load_text_model(args)
    if images:
        require_vision(model)
    if args.draft:
        options["drafter"] = drafter_named(args.draft, device=model.device, threads=args.threads)
    if args.system is not None and (args.raw or not model.has_chat_template):
        raise InputError("--system needs a chat template, and none is applied here. Put the text in the prompt.")
    if args.raw or not (images or model.has_chat_template):
        sequence = model._prompted(prompt)
    else:
        system = [] if args.system is None else [{"role": "system", "content": args.system}]
        started = time.perf_counter()
        sequence = model.sequence(model.prepare([*system, {"role": "user", "content": user_content(images, prompt)}]))
        if images:  # they are encoded as they are appended, so the reply's figures leave this out
            print(f"[{len(images)} image(s) encoded in {time.perf_counter() - started:.2f} s]", file=sys.stderr)
    if args.beams is not None:
        shared = {name: options[name] for name in ("max_tokens", "stop", "constraint")}
        best = beam_search(sequence, args.beams, processors=options["sampler"].processors, **shared)[0]
        print(best.text)
        print_figures(best)
        return
    stream = sequence.stream(**options)
    if args.alternatives:
        _print_alternatives(model, sequence, stream, args.alternatives)
    else:
        print_stream(stream)
        print_figures(stream.finish())


def _constraint(args: argparse.Namespace) -> Any:
    if args.regex is None and args.json_schema is None:
        return None
    from genloop.sampling.constraints import JsonSchema, Regex

    if args.regex is not None:
        return Regex(args.regex)
    inline = args.json_schema.lstrip().startswith("{")
    try:
        return JsonSchema(json.loads(args.json_schema if inline else _read(args.json_schema)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{'The schema' if inline else args.json_schema} is not valid JSON: {error}.") from error


def _prompt(args: argparse.Namespace) -> str:
    if (args.prompt is None) == (args.prompt_file is None):
        raise InputError("Give either a prompt or --prompt-file.")
    if args.prompt not in (None, "-"):
        return str(args.prompt)
    return _read(args.prompt or args.prompt_file)


def _read(path: str) -> str:
    name = "stdin" if path == "-" else path
    with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
        data = file.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"{name} is larger than the limit of {MAX_PROMPT_BYTES >> 20} MiB.")
    try:
        text = decode_text(data).rstrip("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text (at byte {error.start}). Save it as UTF-8.") from error
    if not text:
        raise InputError(f"{name} is empty. Put the text in it.")
    return text


def _print_alternatives(model: Model, sequence: Sequence, stream: Stream, count: int) -> None:
    """A line for each token: the choice, then the likeliest tokens, with the model's own probabilities."""

    def cell(token: Any, logprob: float) -> str:
        return f"{math.exp(logprob):6.1%} {model.decode([token], special=True)!r:<16}"

    while stream.result is None:
        logits = sequence.logits()
        step, normalizer = next(stream), log_normalizer(logits)
        likeliest = np.argsort(-logits, kind="stable")[:count]
        others = " ".join(cell(token, logits[token] - normalizer) for token in likeliest)
        print(f"{cell(step.token, step.logprob)} | {others}".rstrip(), flush=True)
