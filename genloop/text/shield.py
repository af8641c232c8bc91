"""Keeps the markers that a template writes apart from the same spellings in a message's text.

A spelling in a message gets a secret break after its first character, which `encode` takes out again. The break is all
digits, so it survives whatever a template does to a text: `tojson`, `repr`, `upper`, `trim`.
"""

import os
import re
from collections.abc import Collection

from genloop.text.tokenizer import Tokenizer, any_of


def secret_digits() -> str:
    """Starts with the only 9 in it, so that no digits around it can shift where it is found."""
    return f"9{int.from_bytes(os.urandom(9)):024o}"


class Shield:
    def __init__(self, tokenizer: Tokenizer, markers: Collection[int], in_replies: Collection[int]) -> None:
        """`markers` are added tokens that only the template may write. An assistant may write those `in_replies`."""
        self._tokenizer = tokenizer
        self._markers = frozenset(markers)
        self._ids = {tokenizer.added[token]: token for token in markers}
        self._break = secret_digits()
        self._in_text = _first_characters(self._ids)
        self._in_reply = _first_characters([tokenizer.added[token] for token in markers if token not in in_replies])
        self._openers = any_of({spelling[0] for spelling in self._ids if not spelling[0].isalnum()})
        self._spelled = any_of(self._ids)
        self._written = re.compile(f"(?:{self._spelled.pattern})(?!{self._break})")

    def text(self, text: str) -> str:
        return self._in_text.sub(self._broken, text)

    def reply(self, text: str) -> str:
        return self._in_reply.sub(self._broken, text)

    def every_opener(self, text: str) -> str:
        """Also breaks whatever could become a marker if the template joined it to another text, or cut a word out."""
        return self._openers.sub(self._broken, self.text(text)).replace(self._break * 2, self._break)

    def tidied(self, rendered: str) -> str:
        """Without the breaks that turned out to be inside no marker's spelling."""
        first, *others = rendered.split(self._break)
        plain = first + "".join(others)
        kept = [first]
        offset = len(first)
        for part in others:
            if self._spelled.match(plain, offset - 1):
                kept.append(self._break)
            kept.append(part)
            offset += len(part)
        return "".join(kept)

    def plain(self, rendered: str) -> str:
        return rendered.replace(self._break, "")

    def encode(self, rendered: str, *, continuation: bool) -> list[int]:
        tokenizer = self._tokenizer
        written = [self._ids[spelling] for spelling in self._written.findall(rendered)]
        if self._break not in rendered:
            ids = tokenizer.encode(rendered, continuation=continuation)
            if sum(token in self._markers for token in ids) <= len(written):  # a normalizer made none of its own
                return ids
        ids = []
        for before, text, after in zip([None, *written], self._written.split(rendered), [*written, None], strict=True):
            plain = self.plain(text)
            ids += tokenizer.encode_between(before, plain, after, hidden=self._markers, continuation=continuation)
            if after is not None:
                ids.append(after)
        return ids

    def _broken(self, match: re.Match[str]) -> str:
        return match[0] + self._break


def _first_characters(spellings: Collection[str]) -> re.Pattern[str]:
    """Finds the first character of each, also where they overlap."""
    firsts = re.escape("".join({spelling[0] for spelling in spellings}))
    return re.compile(f"(?=[{firsts}])(?={any_of(spellings).pattern})." if spellings else "(?!)", re.DOTALL)
