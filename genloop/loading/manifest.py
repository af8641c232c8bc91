"""What a folder holds, whichever tool exported it."""

from dataclasses import dataclass
from pathlib import Path

# Inputs that graph rewrites add.
LOGIT_ROWS = "genloop.logit_rows"  # int64 [1, rows]: the flat indices of the tokens whose logits are wanted
LAST_POSITIONS = "genloop.last_positions"  # int32 [batch]: of each row's last token
TOTAL_LENGTH = "genloop.total_length"  # int32 [1]: past and new tokens of the longest row, with padding
TOKEN_COUNTS = "genloop.token_counts"  # int32 [batch]: how many of each row's tokens are not padding
PLACES = "genloop.places"  # int64 [tokens, 2]: each token's cache row and position, for the native attention
CACHE = "genloop.cache"  # [rows, heads of all layers, capacity, head_dim], which the native attention writes in place
NATIVE_DOMAIN = "genloop"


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


@dataclass(frozen=True)
class Recipe:
    """How a decoder is to be rewritten."""

    lanes: int = 0  # the vector width of the native kernels, or 0 for stock operators
    ragged: bool = False  # the device's attention honours token counts
    steps_apart: bool = False  # a node for each native step, for onnxruntime's profiler
    own_weights: bool = False  # a copy of the weights, so that no session option is needed to find them
