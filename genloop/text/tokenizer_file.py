"""Reads tokenizer.json. Parsing it is the largest part of a warm start, so the disk cache keeps a quicker form."""

import json
from pathlib import Path

import tokenizers

from genloop import store
from genloop.errors import ModelError
from genloop.files import damaged, read_text

_NAME = "tokenizer.json"


def read_source(folder: Path) -> str:
    path = folder / _NAME
    if not path.exists():
        raise ModelError(f"{folder} has no tokenizer.json. Copy it there from the original model.")

    def build(entry: Path) -> list[Path]:
        source = read_text(path)
        try:
            parse(source)
        except Exception as error:  # tokenizers raises plain Exception
            raise damaged(path, error) from error
        (entry / _NAME).write_bytes(_compact(source).encode())
        return [path]

    key = [path.absolute(), tokenizers.__version__, store.code_digest("text")]
    return (store.cached("tokenizers", key, build) / _NAME).read_bytes().decode()


def parse(source: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(source)
    backend.no_truncation()  # a file saved after training may ask for both
    backend.no_padding()
    return backend


def _compact(source: str) -> str:
    """Merges parse a third faster as "left right" than as pairs, where that spelling means the same."""
    spec = json.loads(source)
    pairs = [merge for merge in spec["model"].get("merges") or () if isinstance(merge, list)]
    if pairs and not any(" " in left + right or left.startswith("#version") for left, right in pairs):
        spec["model"]["merges"] = [" ".join(pair) for pair in pairs]
    return json.dumps(spec, separators=(",", ":"), ensure_ascii=False)
