"""`genloop chat`: a conversation in the terminal, or over a pipe."""

import argparse
import contextlib
import copy
import os
import re
import shlex
import sys
from typing import Any

from genloop.chat import Chat
from genloop.cli.generating import chosen_drafter, generation_options, load_text_model, print_stream
from genloop.cli.inputs import Part, image_part, read_images, require_vision, user_content
from genloop.cli.streams import report
from genloop.errors import InputError
from genloop.sampling.processors import BanSequences
from genloop.sampling.sampler import Sampler

_HELP = (
    "/undo drops the last turn, /retry gives another reply, /image FILE adds a picture to your next message, "
    "/exit or Ctrl-D leaves. Ctrl-C stops a reply."
)
_RETRY_TEMPERATURE = 0.7  # for a chat that is otherwise greedy


def execute(args: argparse.Namespace) -> None:
    options = generation_options(args)
    images = read_images(args)
    chat = Chat(load_text_model(args), system=args.system)
    if images:
        require_vision(chat.model)
    options["drafter"] = chosen_drafter(args, chat.model, chat.sequence)
    rejected: list[tuple[int, ...]] = []
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
        print(_HELP, file=sys.stderr)
    prompt = "> " if interactive and sys.stdout.isatty() else ""
    while True:
        try:
            line = input(prompt).removeprefix("\ufeff").rstrip("\r")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not {error.encoding} text. Save it as UTF-8.") from error
        if line.strip() in ("/exit", "/quit"):
            return
        try:
            if attached := re.fullmatch(r"\s*/image\s+(\S.*?)\s*", line):
                require_vision(chat.model)
                images.append(image_part(_typed_path(attached[1]), args))
                print(f"[{len(images)} image(s) will go with your next message]", file=sys.stderr)
            else:
                _answer(chat, line, images, rejected, options)
        except KeyboardInterrupt:
            print("[stopped]", file=sys.stderr)
        except InputError as error:
            report(f"genloop: {error}")


def _typed_path(text: str) -> str:
    """A terminal puts quotes or backslashes in the name of a file that is dropped on it."""
    if not os.path.lexists(text):
        with contextlib.suppress(ValueError):
            words = shlex.split(text, posix=os.name != "nt")
            if len(words) == 1:
                keeps_quotes = os.name == "nt" and words[0][0] in "\"'"  # PowerShell uses single ones
                return words[0][1:-1] if keeps_quotes else words[0]
    return text


def _answer(
    chat: Chat, line: str, images: list[Part], rejected: list[tuple[int, ...]], options: dict[str, Any]
) -> None:
    """Runs a slash command, or sends the line.

    `images` are those that wait for the next message. `rejected` has the chat's tokens at each /retry of this turn.
    """
    command = line.strip()
    if command == "/undo" and images:
        images.clear()
        print("[the waiting images are dropped]", file=sys.stderr)
    elif command == "/undo":
        chat.undo()
        print("[undone]", file=sys.stderr)
    elif command == "/retry":
        if tokens := chat.sequence.tokens:  # with another end token, it would be the same reply
            rejected += [(*tokens[:-1], last) for last in (tokens[-1], *chat.model.eos_ids)]
        retrying: dict[str, Any] = options | {"sampler": _for_a_retry(options["sampler"], rejected)}
        print_stream(chat.restream(**retrying))
    elif command in ("/help", "/?"):
        print(_HELP, file=sys.stderr)
    elif re.match(r"/\w[\w-]*(\s|$)", line):
        raise InputError(f"unknown command {command[:40]!r}. {_HELP} To send it as text, put a space before it.")
    elif command:
        stream = chat.stream(user_content(images, line), **options)
        images.clear()
        rejected.clear()
        print_stream(stream)


def _for_a_retry(sampler: Sampler, rejected: list[tuple[int, ...]]) -> Sampler:
    """It samples even if the chat is greedy, and cannot repeat a rejected reply to its last token."""
    other = copy.copy(sampler)  # which goes on with the same random numbers
    other.temperature = sampler.temperature or _RETRY_TEMPERATURE
    other.processors = [*sampler.processors, BanSequences(rejected)]
    return other
