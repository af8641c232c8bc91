"""The types that loading, the graph passes and the executor share: what a folder holds, and how it is rewritten."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Inputs that graph rewrites add.
TAIL_ROWS = "genloop.tail_rows"  # int64 [1, rows]: the flat indices of the tokens that go on after the last attention
LOGIT_ROWS = "genloop.logit_rows"  # int64 [1, rows]: which of those go through the LM head too
WANTED_LAYERS = "genloop.wanted_layers"  # int64 [layers + 1]: not 0 where a chain is to give those hidden states
LAST_POSITIONS = "genloop.last_positions"  # int32 [batch]: of each row's last token
TOTAL_LENGTH = "genloop.total_length"  # int32 [1]: past and new tokens of the longest row, with padding
TOKEN_COUNTS = "genloop.token_counts"  # int32 [batch]: how many of each row's tokens are not padding
# The native attention's inputs. It writes the cache in place.
PLACES = "genloop.places"  # int64 [tokens, 3]: each one's row of the tables, its position, and the rows that store it
TABLES = "genloop.tables"  # int64 [rows, blocks]: the blocks that hold each sequence, in order
# uint8 [blocks, heads of all layers, positions in a block, bytes of a position]. There is one for each size of head.
CACHE = "genloop.cache"
# [positions, rotated pairs]: a long-rope graph's tables, either the short or the long ones.
COSINES = "genloop.cosines"
SINES = "genloop.sines"
FEATURES = "genloop.features"  # float32 [rows, hidden]: what the vision stage made of one image
FEATURE_ROWS = "genloop.feature_rows"  # int64 [batch, tokens]: the row that replaces each token's embedding, or -1
LORA_DOWN = "genloop.lora_down."  # followed by a number: [inputs, rank]
LORA_UP = "genloop.lora_up."  # followed by the same number: [rank, columns]

HIDDEN_STATES = "hidden_states"  # an added output, [batch, tokens, hidden]: the input of the LM head
LAYER = "genloop.layer."  # followed by a number: an added output, [batch, tokens, hidden], which is that layer's input
TAIL_AXIS = "tail_rows"  # the second axis of an output that has only the TAIL_ROWS
NATIVE_DOMAIN = "genloop"
PACKED_WEIGHTS = "packed.bin"  # the native kernels' weights, beside a prepared graph

Pairs = tuple[tuple[str, str], ...]  # (past input, present output)


@dataclass(frozen=True)
class TensorNames:
    """The decoder's inputs and outputs. It has either `ids` or `embeds`, and may lack `mask` and `positions`."""

    ids: str = "input_ids"
    embeds: str = "inputs_embeds"
    mask: str = "attention_mask"
    positions: str = "position_ids"
    logits: str = "logits"
    cache: Pairs = ()  # each layer's keys, then its values
    states: Pairs = ()  # of conv and recurrent layers
    layers: tuple[str, ...] = ()  # the tensors that are transformers' `hidden_states`, if the graph tells them


@dataclass(frozen=True)
class StatedRope:
    """A rope that config.json states, as transformers computes it."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of features
    unstretched: tuple[float, ...]  # the same, before the rope was stretched over a longer context
    amplitude: float
    queries_scaled_from: int  # from this position on, queries grow with the logarithm of theirs. 0 for never


@dataclass(frozen=True)
class Manifest:
    """What a model's folder holds, whichever tool exported it.

    It is made from the configs alone. What they leave empty or 0 is filled in from the decoder's inputs and outputs.
    Its repr is part of the disk cache's key for a prepared graph, so all that a graph pass needs of a config goes here.
    """

    folder: Path  # has the tokenizer and the configs
    layout: str
    decoder: Path  # the graph that gives the logits
    names: TensorNames = TensorNames()
    vocab_size: int = 0
    context_length: int = 0
    kv_heads: int = 0  # of the first layer, as is `head_dim`
    head_dim: int = 0
    cache_shapes: tuple[tuple[int, int], ...] = ()  # the heads and their size, for each of `names.cache`
    heads_guessed: bool = False  # kv_heads and head_dim were derived, so the graph's own sizes override them
    eos_ids: tuple[int, ...] = ()
    family: str = ""  # the config's model type
    stages: Mapping[str, Path] = field(default_factory=dict)  # the other graphs, by role, such as "vision"
    first_pass: Path | None = None  # a split export's decoder without a past
    single_steps: bool = False  # once there is a past, the decoder is right for only one token at a time
    start_id: int | None = None  # the first token of an encoder-decoder's output
    long_rope: int = 0  # past this many tokens, every position is rotated by other tables
    # A long rope's factors, mscales and rope_theta, unchecked and under config.json's names.
    long_rope_settings: Mapping[str, Any] = field(default_factory=dict)
    # If a rope is stretched: that of "all" layers, or of the "global" and the "local" ones, to check an export against.
    ropes: Mapping[str, StatedRope] = field(default_factory=dict)
    window: int = 0  # the sliding window that the config states: how many positions a token sees, itself included
    sliding_layers: tuple[int, ...] | None = None  # the layers with that window; None if the config does not tell
    possible_window: int = 0  # if no config tells: the shortest window that published models of this kind have
    decodes_frames: bool = False  # CTC or a transducer, which has no token decoder
    # The parsed config files that say how to prepare images or audio, by file name. An absent file is empty.
    media_configs: Mapping[str, dict[str, Any]] = field(default_factory=dict, compare=False, repr=False)
    title: str = field(default="The model", compare=False, repr=False)  # as the user named it
    lease: object = field(default=None, compare=False, repr=False)  # keeps a conversion in the disk cache

    @property
    def has_uneven_cache(self) -> bool:
        return len(set(self.cache_shapes)) > 1


@dataclass(frozen=True)
class Recipe:
    """The options of the graph passes. They follow from the device and from the arguments of `load`."""

    lanes: int = 0  # the vector width of the native kernels, or 0 for stock operators
    ragged: bool = False  # the device's attention honours token counts
    attends_in_float32: bool = True
    honours_windows: bool = True  # the device's GroupQueryAttention reads `local_window_size`
    exposes_layers: bool = True  # each layer's hidden states become outputs
    plain_operators: bool = False  # for a device that ignores or refuses options such as rotation within attention
    steps_apart: bool = False  # a node for each native step, for onnxruntime's profiler
    widen: tuple[str, ...] = ()  # 16-bit types that become float32
    adapted: tuple[str, ...] = ()  # the projections that get LoRA inputs
    own_weights: bool = False  # a copy of the weights, so that no session option is needed to find them


def native_cache_name(index: int) -> str:
    return f"{CACHE}.{index}" if index else CACHE


def table_file(folder: Path, name: str, long: bool) -> Path:
    """Where a prepared graph keeps COSINES or SINES."""
    return folder / f"{name}.{'long' if long else 'short'}.bin"
