"""What a folder holds, whichever tool exported it."""

from dataclasses import dataclass
from pathlib import Path

# Inputs that graph rewrites add.
LOGIT_ROWS = "genloop.logit_rows"  # int64 [1, rows, 2]: the (batch, token) indices whose logits are wanted
TOKEN_COUNTS = "genloop.token_counts"  # int32 [batch]: how many of each row's tokens are not padding


@dataclass(frozen=True)
class TensorNames:
    ids: str
    mask: str
    positions: str
    logits: str
    cache: tuple[tuple[str, str], ...]  # (past input, present output)


@dataclass(frozen=True)
class Manifest:
    folder: Path
    layout: str
    decoder: Path
    names: TensorNames
    vocab_size: int
    context_length: int
    kv_heads: int
    head_dim: int
    eos_ids: tuple[int, ...]
