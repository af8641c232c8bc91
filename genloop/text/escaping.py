"""Keeps a message's text from being encoded as one of the chat template's markers.

A marker is an added token that only the template may write, such as <|im_start|>. Where a message spells one, a random
string, the escape, goes in after its first character: `<ESCAPE|im_start|>`. After rendering, `encode` takes the escapes
out and encodes those spellings as plain text. The escape is all digits, so it survives whatever a template does to a
text: `tojson`, `repr`, `upper`, `trim`.
"""

import os
import re
from collections.abc import Collection

from genloop.text.tokenizer import Tokenizer, any_of


def secret_digits() -> str:
    """A string that no message can guess. Its only 9 comes first, so digits around it cannot shift a match."""
    return f"9{int.from_bytes(os.urandom(9)):024o}"


class MarkerEscaper:
    def __init__(self, tokenizer: Tokenizer, markers: Collection[int], in_replies: Collection[int]) -> None:
        """`markers` are the markers' ids. An assistant's message may hold those `in_replies`, such as <think>."""
        self._tokenizer = tokenizer
        self._markers = frozenset(markers)
        self._ids = {tokenizer.added[token]: token for token in markers}  # by spelling
        self._escape = secret_digits()
        barred_from_replies = [tokenizer.added[token] for token in markers if token not in in_replies]
        self._starts_in_text = _first_characters(self._ids)
        self._starts_in_reply = _first_characters(barred_from_replies)
        self._openers = any_of({spelling[0] for spelling in self._ids if not spelling[0].isalnum()})  # such as < and [
        self._any_marker = any_of(self._ids)
        self._unescaped_marker = re.compile(f"(?:{self._any_marker.pattern})(?!{self._escape})")

    def escape(self, text: str) -> str:
        return self._starts_in_text.sub(self._with_escape, text)

    def escape_reply(self, text: str) -> str:
        """Leaves the markers that an assistant may write."""
        return self._starts_in_reply.sub(self._with_escape, text)

    def escape_openers(self, text: str) -> str:
        """Also escapes each sign that begins some marker, in case the template joins texts or cuts a word out."""
        escaped = self._openers.sub(self._with_escape, self.escape(text))
        return escaped.replace(self._escape * 2, self._escape)

    def drop_needless_escapes(self, rendered: str) -> str:
        """Keeps only the escapes that lie inside a marker's spelling."""
        first, *others = rendered.split(self._escape)
        plain = first + "".join(others)
        kept = [first]
        offset = len(first)
        for part in others:
            if self._any_marker.match(plain, offset - 1):
                kept.append(self._escape)
            kept.append(part)
            offset += len(part)
        return "".join(kept)

    def unescape(self, rendered: str) -> str:
        return rendered.replace(self._escape, "")

    def encode(self, rendered: str, *, continuation: bool) -> list[int]:
        """The markers that the template wrote become their tokens, and all that lies between them is plain text."""
        tokenizer = self._tokenizer
        written = [self._ids[spelling] for spelling in self._unescaped_marker.findall(rendered)]
        if self._escape not in rendered:
            ids = tokenizer.encode(rendered, continuation=continuation)
            marker_count = sum(token in self._markers for token in ids)
            if marker_count <= len(written):  # there are more if the normalizer has turned text into a marker
                return ids
        ids = []
        texts = self._unescaped_marker.split(rendered)
        for before, text, after in zip([None, *written], texts, [*written, None], strict=True):
            plain = self.unescape(text)
            ids += tokenizer.encode_between(before, plain, after, as_text=self._markers, continuation=continuation)
            if after is not None:
                ids.append(after)
        return ids

    def _with_escape(self, match: re.Match[str]) -> str:
        return match[0] + self._escape


def _first_characters(spellings: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of each occurrence of these spellings, also where occurrences overlap."""
    if not spellings:
        return re.compile("(?!)")  # matches nothing
    firsts = re.escape("".join({spelling[0] for spelling in spellings}))
    return re.compile(f"(?=[{firsts}])(?={any_of(spellings).pattern}).", re.DOTALL)
