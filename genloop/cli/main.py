"""Parses the command line. A command's module is imported only when it runs, so that `--help` is instant."""

import argparse
import codecs
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from genloop import GenloopError, __version__
from genloop.cli.streams import report, standard_streams, visible

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for the benchmark
_MODEL_HELP = "a folder, an .onnx file or a hub id"
_MODULES = {"bench": "genloop.bench.command"}  # the others are in this package


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {visible(message)} (see --help)\n")


def add_load_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loading")
    group.add_argument("--device", default="auto", help="auto (the default), cpu, cuda, cuda:N, webgpu, dml or dml:N")
    group.add_argument("--precision", help="what to convert to, or which export to pick: int8, int4, fp32, fp16, bf16")
    group.add_argument("--kernels", default="auto", help="auto (the default), native or stock")
    group.add_argument("--threads", type=int, help="default: one for each performance core that may be used")
    _add_source_options(group)


def _add_source_options(group: argparse._ActionsContainer) -> None:
    group.add_argument("--revision", help="a branch, tag or commit of a hub model")
    group.add_argument("--subfolder", help="the folder that holds the model, inside its repository or folder")


def load_options(args: argparse.Namespace) -> dict[str, object]:
    names = ("device", "precision", "threads", "kernels", "revision", "subfolder")
    return {name: getattr(args, name) for name in names}


def add_bench_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help=f"default: {DEFAULT_MODEL}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results, with every sample, here")
    parser.add_argument("--explain", action="store_true", help="from a plain loop to genloop, one change at a time")
    parser.add_argument("--strategies", action="store_true", help="speculation, beams, constraints and restoring")
    parser.add_argument("--batches", action="store_true", help="many prompts, together and one by one")
    parser.add_argument("--draft", default="lookup", metavar="DRAFTER", help="for --strategies: as in run")
    parser.add_argument("--kv-cache", default="auto", help="auto (the default) or int8, for the native kernels")
    parser.add_argument("--profile", action="store_true", help="add the time of each operator")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each prefill; steps get three times as many")
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 512, 2000], metavar="N", help="for decoding")
    parser.add_argument("--prompts", type=int, nargs="+", default=[512, 2048], metavar="N", help="for prefill")
    _add_drafting_options(parser)
    add_load_options(parser)


def _add_drafting_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("timing drafters against plain decoding")
    group.add_argument(
        "--drafter",
        action="append",
        metavar="MODULE:NAME",
        help="NAME(model) makes the drafter; or suffix, lookup or a smaller model; may be repeated",
    )
    group.add_argument("--questions", type=Path, metavar="FILE", help="a prompt on each line, or Spec-Bench's JSONL")
    group.add_argument("--per-task", type=int, metavar="N", help="only the first N questions of each task")
    group.add_argument(
        "--accept",
        action="append",
        metavar="RULE",
        help="match (default), rejection or MODULE:NAME; may be repeated",
    )
    group.add_argument("--temperature", type=float, help="default: 0 (greedy)")
    group.add_argument("--draft-tokens", type=int, metavar="N", help="a fixed limit; default: cut to what pays")
    group.add_argument("--max-tokens", type=int, metavar="N", help="of each answer; default: 128")


def _codec(name: str) -> str:
    try:
        "".encode(name)  # refuses the codecs that are not for text
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is no known encoding, such as cp1252 or shift_jis") from None
    return codecs.lookup(name).name


def _add_template_options(parser: argparse.ArgumentParser, *, prefills: bool) -> None:
    group = parser.add_argument_group("the chat template")
    group.add_argument("--tools", metavar="JSON", help="a list of the tools' JSON schemas: a file, or JSON")
    group.add_argument(
        "--chat-template-kwargs", metavar="JSON", help='its variables: a file, or JSON like {"enable_thinking": false}'
    )
    group.add_argument(
        "--add-generation-prompt", action=argparse.BooleanOptionalAction, help="start the assistant's turn (default)"
    )
    group.add_argument(
        "--continue-final-message", action="store_true", default=None, help="go on with the last message instead"
    )
    if prefills:
        group.add_argument("--prefill", metavar="TEXT", help="the reply starts with this; what follows is printed")


def _add_generation_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generating")
    group.add_argument("--system", help="the system message")
    group.add_argument("--max-tokens", type=int, default=256, help="default: 256")
    group.add_argument("--min-tokens", type=int, default=0)
    group.add_argument("--stop", action="append", default=[], help="a stop string or a control token; may be repeated")
    group.add_argument("--temperature", type=float, help="default: 0 (greedy), or 1 with any of the next four")
    group.add_argument("--top-k", type=int)
    group.add_argument("--top-p", type=float)
    group.add_argument("--min-p", type=float)
    group.add_argument("--seed", type=int)
    group.add_argument("--repetition-penalty", type=float)


def _add_draft_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft",
        metavar="DRAFTER",
        help="speculate with a smaller model, suffix, lookup or none; default: suffix, where that changes no bit",
    )


def _add_image_options(parser: argparse.ArgumentParser, *, attaches: bool) -> None:
    group = parser.add_argument_group("images")
    if attaches:
        group.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture; may be repeated")
    group.add_argument("--max-tiles", type=int, metavar="N", help="for each image; fewer are quicker, and see less")
    group.add_argument("--resolution", type=int, metavar="PIXELS", help="an image's longer side, before it is tiled")


def _parser() -> Parser:
    parser = Parser(prog="genloop", description="Fast, exact generation loops on plain onnxruntime.")
    parser.add_argument("--version", action="version", version=f"genloop {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _define_run(command("run", "stream the answer to one prompt"))
    _define_chat(
        command("chat", "talk to a model; /image, /undo, /retry and /exit are commands, and Ctrl-C stops a reply")
    )
    _define_batch(command("batch", "answer a file of prompts; run it again to resume"))
    _define_transcribe(command("transcribe", "write down the speech in an audio or video file"))
    _define_convert(command("convert", "convert a safetensors checkpoint to an ONNX folder"))
    _define_inspect(
        command("inspect", "show a model's stages, tensors, cache and rewrites; or, with no model, the devices")
    )
    add_bench_options(command("bench", "measure genloop beside a plain loop on the same file"))
    return parser


def _add_encoding_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding", type=_codec, metavar="NAME", help="of the file, such as cp1252; default: UTF-8 or UTF-16"
    )


def _define_run(run: argparse.ArgumentParser) -> None:
    run.add_argument("model", help=_MODEL_HELP)
    run.add_argument("prompt", nargs="?", help="the prompt, or - to read it from stdin")
    run.add_argument("-f", "--prompt-file", metavar="FILE", help="read the prompt from a file")
    run.add_argument("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    run.add_argument(
        "--alternatives", type=int, default=0, metavar="N", help="list the N likeliest tokens at each step"
    )
    _add_draft_option(run)
    run.add_argument("--beams", type=int, metavar="N", help="search with N beams, and print the best")
    shapes = run.add_mutually_exclusive_group()
    shapes.add_argument("--json-schema", metavar="SCHEMA", help="answer in JSON that fits this schema: a file, or JSON")
    shapes.add_argument("--regex", metavar="PATTERN", help="answer with text that matches this pattern")
    _add_encoding_option(run)
    _add_template_options(run, prefills=True)
    _add_generation_options(run)
    _add_image_options(run, attaches=True)
    add_load_options(run)


def _define_chat(chat: argparse.ArgumentParser) -> None:
    chat.add_argument("model", help=_MODEL_HELP)
    _add_draft_option(chat)
    _add_generation_options(chat)
    _add_image_options(chat, attaches=True)
    add_load_options(chat)


def _define_batch(batch: argparse.ArgumentParser) -> None:
    batch.add_argument("model", help=_MODEL_HELP)
    batch.add_argument("input", help="JSONL, CSV or plain lines")
    batch.add_argument("output", help="the JSONL file to write")
    batch.add_argument("--format", choices=["jsonl", "csv", "lines"], help="default: by the input's extension")
    batch.add_argument("--raw", action="store_true", help="continue prompts as they are, without the chat template")
    batch.add_argument("--max-batch", type=int, default=8, metavar="N", help="rows that share a pass (default: 8)")
    batch.add_argument("--ray", nargs="?", const="local", metavar="ADDRESS", help="run on a new local Ray, or join one")
    batch.add_argument("--actors", type=int, default=2, metavar="N", help="models that Ray runs (default: 2)")
    _add_encoding_option(batch)
    _add_template_options(batch, prefills=False)
    _add_generation_options(batch)
    _add_image_options(batch, attaches=False)
    add_load_options(batch)


def _define_transcribe(transcribe: argparse.ArgumentParser) -> None:
    transcribe.add_argument("model", help=_MODEL_HELP)
    transcribe.add_argument("audio", help="WAV, FLAC, MP3, Ogg, M4A, WebM, MP4 and so on, or - to read it from stdin")
    transcribe.add_argument("-o", "--output", metavar="FILE", help="default: stdout")
    transcribe.add_argument(
        "--format", choices=["text", "srt", "vtt", "json"], help="default: by the output's extension, or text"
    )
    transcribe.add_argument("--language", metavar="CODE", help="the spoken language, such as en; default: detected")
    transcribe.add_argument(
        "--task", choices=["transcribe", "translate"], default="transcribe", help="translate: to English"
    )
    transcribe.add_argument("--prompt", help="text that sets the spelling and style")
    transcribe.add_argument("--beams", type=int, metavar="N", help="search with N beams")
    add_load_options(transcribe)


def _define_convert(convert: argparse.ArgumentParser) -> None:
    convert.add_argument("source", help="a folder or a hub id")
    convert.add_argument("output", help="the folder to make")
    convert.add_argument("--precision", default="int8", help="int8 (the default), int4, fp32, fp16 or bf16")
    convert.add_argument(
        "--device", default="cpu", help="what the graph is for: cpu (the default), cuda, webgpu or dml"
    )
    _add_source_options(convert)


def _define_inspect(inspect: argparse.ArgumentParser) -> None:
    inspect.add_argument("model", nargs="?", help=_MODEL_HELP)
    add_load_options(inspect)


def guarded(command: Callable[[], None]) -> int:
    """Runs a command. A failure becomes one line on stderr and an exit status."""
    with standard_streams():
        try:
            command()
            sys.stdout.flush()
        except BrokenPipeError:  # the reader has gone, as with `| head`
            return 141  # a shell's status for SIGPIPE
        except (GenloopError, OSError) as error:
            report(f"genloop: {error}")
            return 1
        except MemoryError:
            report("genloop: There is not enough memory. Close other programs, or use a smaller model or input.")
            return 1
        except KeyboardInterrupt:
            print(file=sys.stderr)
            return 130  # a shell's status for SIGINT
    return 0


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    after_dashes = rest[:1] == ["--"]
    if after_dashes:
        rest = rest[1:]
    # argparse does not fill an optional positional that follows a flag, as in `run MODEL --raw PROMPT`.
    lacks_prompt = args.command == "run" and args.prompt is None
    if lacks_prompt and len(rest) == 1 and (after_dashes or not _is_flag(rest[0])):
        args.prompt = rest.pop()
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if args.command is None:
        parser.print_help()
        return 0
    module = _MODULES.get(args.command, f"genloop.cli.{args.command}")
    return guarded(lambda: importlib.import_module(module).execute(args))


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-" and " " not in word
