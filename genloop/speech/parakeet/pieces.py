"""A recognizer's vocabulary, which only ever goes from ids to text."""

import re
from collections.abc import Iterable
from pathlib import Path

from genloop.storage.files import damaged, read_text
from genloop.text.tokenizer import Tokenizer

SPACE = "\u2581"
_BLANKS = ("<blk>", "<blank>")
_CONTROL = re.compile(r"<(blk|blank|pad|unk|/?s|\|.*\|)>")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Pieces:
    def __init__(self, path: Path, blank: int | None = None) -> None:
        """`blank` is what the config says. The file need not list it then."""
        found = _of_tokenizer(path) if path.suffix == ".json" else _of_lines(path)
        if blank is None:
            blank = next((token for token, piece in found.items() if piece in _BLANKS), None)
        if blank is None:
            raise damaged(path, f"it has no {_BLANKS[0]}, which should be its last piece")
        found.setdefault(blank, _BLANKS[0])
        if len(found) < 2 or max(found) != len(found) - 1:
            raise damaged(path, f"its ids, with the blank's {blank}, do not run from 0 without a gap")
        self.blank, self.spellings = blank, tuple(found[token] for token in range(len(found)))

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        data = bytearray()
        for piece in map(self.spellings.__getitem__, tokens):
            if byte := _BYTE.fullmatch(piece):
                data.append(int(byte[1], 16))
            elif special or not _CONTROL.fullmatch(piece):
                data += piece.replace(SPACE, " ").encode()
        return data.decode(errors="replace").strip()

    def starts_word(self, token: int) -> bool:
        """Chinese and Japanese have no spaces, so there any letter may. Korean has them."""
        first = self.spellings[token][:1]
        return first in (SPACE, " ") or (first >= "\u3041" and first.isalpha() and not "\uac00" <= first <= "\ud7a3")


def _of_tokenizer(path: Path) -> dict[int, str]:
    return {token: piece for piece, token in Tokenizer(path.parent).backend.get_vocab().items()}


def _of_lines(path: Path) -> dict[int, str]:
    lines = [line for line in read_text(path).split("\n") if line.strip(" \t")]
    entries = [re.fullmatch(r"(.*)[ \t]([0-9]{1,9})[ \t]*", line) for line in lines]
    if not any(entries):
        return dict(enumerate(lines))
    found = {int(entry[2]): entry[1] or " " for entry in entries if entry}
    if len(found) != len(lines):
        raise damaged(path, "each line must hold a piece and an id of its own")
    return found
