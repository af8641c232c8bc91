"""A recognizer's SentencePiece vocabulary. It only decodes: such a model takes no text."""

import re
from collections.abc import Iterable
from pathlib import Path

from genloop.storage.files import damaged, read_text
from genloop.text.tokenizer import Tokenizer

SPACE = "\u2581"  # how SentencePiece spells a space
_BLANKS = ("<blk>", "<blank>")
_CONTROL = re.compile(r"<(blk|blank|pad|unk|/?s|\|.*\|)>")
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class Pieces:
    def __init__(self, path: Path, blank: int | None = None) -> None:
        """`blank` is the blank's id, if the config states it. The file then need not list the blank."""
        by_id = _read_tokenizer(path) if path.suffix == ".json" else _read_lines(path)
        if blank is None:
            blank = next((token for token, piece in by_id.items() if piece in _BLANKS), None)
        if blank is None:
            raise damaged(path, f"it has no {_BLANKS[0]}, which should be its last piece")
        by_id.setdefault(blank, _BLANKS[0])
        if len(by_id) < 2 or max(by_id) != len(by_id) - 1:
            raise damaged(path, f"its ids, with the blank's {blank}, do not run from 0 without a gap")
        self.blank = blank
        self.spellings = tuple(by_id[token] for token in range(len(by_id)))

    def decode(self, tokens: Iterable[int], special: bool = False) -> str:
        shown = (token for token in tokens if special or not _CONTROL.fullmatch(self.spellings[token]))
        return b"".join(map(self.token_bytes, shown)).decode(errors="replace").strip()

    def token_bytes(self, token: int) -> bytes:
        piece = self.spellings[token]
        if byte := _BYTE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace(SPACE, " ").encode()

    def starts_word(self, token: int) -> bool:
        """Chinese and Japanese have no spaces, so there any letter may start a word. Korean has spaces."""
        first = self.spellings[token][:1]
        if first in (SPACE, " "):
            return True
        is_east_asian_letter = first >= "\u3041" and first.isalpha()
        is_hangul = "\uac00" <= first <= "\ud7a3"
        return is_east_asian_letter and not is_hangul


def _read_tokenizer(path: Path) -> dict[int, str]:
    return {token: piece for piece, token in Tokenizer(path.parent).backend.get_vocab().items()}


def _read_lines(path: Path) -> dict[int, str]:
    """Each line holds a piece and its id, or else each holds only a piece."""
    lines = [line for line in read_text(path).split("\n") if line.strip(" \t")]
    entries = [re.fullmatch(r"(.*)[ \t]([0-9]{1,9})[ \t]*", line) for line in lines]
    if not any(entries):
        return dict(enumerate(lines))
    by_id = {int(entry[2]): entry[1] or " " for entry in entries if entry}
    if len(by_id) != len(lines):
        raise damaged(path, "each line must hold a piece and an id of its own")
    return by_id
