"""`genloop batch`"""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from genloop import arguments
from genloop.batch.reading import read_rows
from genloop.batch.results import open_results
from genloop.batch.rows import OPTIONS, RowRunner
from genloop.cli.generating import load_text_model
from genloop.cli.main import load_options
from genloop.errors import InputError
from genloop.progress import track_stream


def execute(args: argparse.Namespace) -> None:
    source, target = Path(args.input), Path(args.output)
    if not source.exists():
        raise InputError(f"{source} does not exist. Pass a file of prompts: JSONL, CSV or one on each line.")
    if not source.is_file():
        raise InputError(f"{source} is not a regular file. Save the prompts in one, so that a run can resume.")
    total = sum(1 for _ in read_rows(source, args.format))  # also finds a file that cannot be read at all
    if target.exists() and target.samefile(source):
        raise InputError(f"The output {target} is the input. Choose another name.")
    options: dict[str, Any] = {name: getattr(args, name, None) for name in OPTIONS}
    options |= {"raw": args.raw, "max_batch": args.max_batch, "image_folder": source.absolute().parent}
    runner = RowRunner(load_text_model(args), **options)  # with Ray too: it converts once, and explains a failure

    with open_results(target) as results, contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices
        rows = read_rows(source, args.format)
        results.skip_done(rows)
        results.keep_to(runner.settings)
        resumed = results.count
        if args.ray and resumed < total:
            from genloop.batch.ray import answers_on_ray

            del runner
            model = str(Path(args.model).absolute()) if os.path.lexists(args.model) else args.model
            actors = arguments.integer("--actors", args.actors, least=1)
            answers = answers_on_ray(rows, args.ray, actors, model, load_options=load_options(args), **options)
        else:
            answers = runner.answers(rows)
        for row, answer in track_stream(answers, "Generating", resumed, total):
            results.write(row, answer)
    earlier = f", {resumed} of them from an earlier run" if resumed else ""
    print(f"[{results.count} rows in {target}{earlier}; {results.errors} with an error]", file=sys.stderr)
