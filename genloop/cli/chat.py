"""`genloop chat`"""

import argparse
import contextlib
import re
import sys
from typing import Any

from genloop.chat import Chat
from genloop.cli.generating import generation_options, load_model, print_stream
from genloop.errors import InputError

_HELP = "/undo drops the last turn, /retry answers it again, /exit or Ctrl-D leaves. Ctrl-C stops a reply."


def execute(args: argparse.Namespace) -> None:
    options = generation_options(args)
    chat = Chat(load_model(args), system=args.system)
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
        print(_HELP, file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive and sys.stdout.isatty() else "").removeprefix("\ufeff").rstrip("\r")
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InputError(f"The input is not {error.encoding} text. Save it as UTF-8.") from error
        if line.strip() in ("/exit", "/quit"):
            return
        try:
            _answer(chat, line, options)
        except KeyboardInterrupt:
            print("[stopped]", file=sys.stderr)
        except InputError as error:
            print(f"genloop: {error}", file=sys.stderr)


def _answer(chat: Chat, line: str, options: dict[str, Any]) -> None:
    command = line.strip()
    if command == "/undo":
        chat.undo()
        print("[undone]", file=sys.stderr)
    elif command == "/retry":
        print_stream(chat.restream(**options))
    elif re.fullmatch(r"/[a-z]+", command):
        print(_HELP, file=sys.stderr)
    elif command:
        print_stream(chat.stream(line, **options))
