"""`genloop batch`: answers a file of prompts, and resumes where an earlier run stopped."""

import argparse
import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from genloop import arguments
from genloop.batch.fields import OPTIONS
from genloop.batch.output_files import check_output, read_run_file
from genloop.batch.reading import read_rows
from genloop.batch.results import open_results
from genloop.batch.rows import RowRunner
from genloop.cli.generating import load_text_model
from genloop.cli.inputs import template_options
from genloop.cli.main import load_options
from genloop.cli.streams import report
from genloop.errors import GenloopError, InputError
from genloop.progress import track_stream


def execute(args: argparse.Namespace) -> None:
    source = Path(args.input)
    target = Path(args.output)
    _check_input(source, target)
    is_resuming = check_output(target)
    lenient_table = is_resuming and _has_lenient_table(target)
    read = functools.partial(read_rows, source, args.format, args.encoding, lenient_table=lenient_table)
    total = sum(1 for _ in read())  # also finds a file that cannot be read at all
    options: dict[str, Any] = {name: getattr(args, name, None) for name in OPTIONS}
    options |= template_options(args)
    options |= {"raw": args.raw, "max_batch": args.max_batch, "image_folder": source.absolute().parent}
    # The model is loaded here with Ray too, so that it is converted only once, and a failure is reported plainly.
    runner = RowRunner(load_text_model(args), **options)
    settings = runner.settings

    with open_results(target) as results, contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices
        results.skip_done(read(), source.name)
        results.require_same_settings(settings, source.name, lenient_table)
        resumed = results.count - results.errors
        rows = results.unanswered(read())
        if args.ray and resumed < total:
            from genloop.batch.ray import answers_on_ray

            del runner  # frees the model, since each actor loads its own
            model = str(Path(args.model).absolute()) if os.path.lexists(args.model) else args.model
            actors = arguments.integer("--actors", args.actors, least=1)
            answers = answers_on_ray(rows, args.ray, actors, model, load_options=load_options(args), **options)
        else:
            answers = runner.answers(rows)
        for row, answer in track_stream(answers, "Generating", resumed, total):
            results.write(row, answer)
    if results.errors:
        raise GenloopError(
            f"{results.errors} of the {results.count} rows in {target} failed, and the same command tries them again. "
            f"The first is at {results.first_error}"
        )
    earlier = f", {resumed} of them from an earlier run" if resumed else ""
    report(f"[{results.count} rows in {target}{earlier}]")


def _check_input(source: Path, target: Path) -> None:
    if not source.exists():
        raise InputError(f"{source} does not exist. Pass a file of prompts: JSONL, CSV or one on each line.")
    if not source.is_file():
        raise InputError(f"{source} is not a regular file. Save the prompts in one, so that a run can resume.")
    if target.exists() and target.samefile(source):
        raise InputError(f"The output {target} is the input. Choose another name.")


def _has_lenient_table(target: Path) -> bool:
    run_file = read_run_file(target)
    return run_file is not None and run_file.lenient_table
