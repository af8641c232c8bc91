"""Graphs with the traits of onnxruntime-genai's early builders, and the checks that the real ones get too."""

import json
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from genloop.model import parts_of
from tests.support import tiny
from tests.support.kinds import DIM, FLOAT, HALF, HEADS, HIDDEN, add_input, add_output, op
from tests.support.llama import llama_logits

THRESHOLD, WINDOW = 280, 40  # the threshold lies past a prompt's first chunk
INT64, INT32 = ir.DataType.INT64, ir.DataType.INT32
FACTORS = {"short_factor": np.linspace(1.05, 2, 8).tolist(), "long_factor": np.geomspace(1.1, 60, 8).tolist()}
_CONTRIB = "com.microsoft"


@dataclass
class EarlyExport:
    """A Phi-3. `write` gives its export, and `logits` what the model should compute, in NumPy."""

    tables: str = "plain"  # or a long rope's: "if", "if, overscaled", "long alone", "stacked"
    attention: str = "fused rotary"  # or "separate rotary", or "multi-head", which has separate rotary too
    kv_heads: int = HEADS
    context: int = 560
    window: int | None = WINDOW
    writes_window: bool = False
    half: bool = False
    producer: str = "onnxruntime-genai"

    @property
    def config(self):
        config = tiny.CONFIG | {"model_type": "phi3", "num_key_value_heads": self.kv_heads}
        config |= {"max_position_embeddings": self.context, "sliding_window": self.window}
        if self.tables != "plain":
            config |= {"original_max_position_embeddings": THRESHOLD, "rope_scaling": {"type": "su", **FACTORS}}
        return config

    def logits(self, tokens):
        """After each token, what a run over the tokens up to there gives."""
        short, long = (
            llama_logits(self.config, self._weights(), tokens, self._turns(kind, len(tokens)), self.window)
            for kind in FACTORS
        )
        return np.concatenate([short[:THRESHOLD], long[THRESHOLD:]])

    def write(self, folder, config=True):
        """With the nodes in a random order, and with config.json only if asked."""
        folder.mkdir(exist_ok=True)
        proto = ir.to_proto(self._model())
        nodes = [proto.graph.node[index] for index in np.random.default_rng(0).permutation(len(proto.graph.node))]
        del proto.graph.node[:]
        proto.graph.node.extend(nodes)
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        decoder = {"head_size": DIM, "num_hidden_layers": 2, "num_key_value_heads": self.kv_heads}
        model = {"type": "phi3", "context_length": self.context, "vocab_size": 300, "decoder": decoder}
        (folder / "genai_config.json").write_text(json.dumps({"model": model}))
        if config:
            (folder / "config.json").write_text(json.dumps(self.config))
        tiny.write_tokenizer(folder)
        return folder

    def _weights(self):
        """fp16 holds them exactly."""
        weights = tiny.random_weights(self.config)
        return {name: weight.astype(np.float16).astype(np.float32) for name, weight in weights.items()}

    def _turns(self, kind, positions, magnitude=None):
        """[positions, pairs], complex"""
        angles = np.outer(np.arange(positions), 10000.0 ** -(np.arange(0, DIM, 2) / DIM))
        if self.tables == "plain":
            return np.exp(1j * angles)
        magnitude = magnitude or np.sqrt(1 + np.log(self.context / THRESHOLD) / np.log(THRESHOLD))
        return magnitude * np.exp(1j * angles / FACTORS[kind])

    def _model(self):
        graph = self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 14, _CONTRIB: 1}, name="early")
        self._type = HALF if self.half else FLOAT
        self._float = self._type.numpy().type
        self._known = self._weights()
        ids = add_input(graph, "input_ids", INT64, "batch_size", "sequence_length")
        mask = add_input(graph, "attention_mask", INT64, "batch_size", "total_sequence_length")
        self._count, self._total = (self._op("Gather", self._op("Shape", x), 1) for x in (ids, mask))
        self._total.producer().name = "/model/attn_mask_reformat/attn_mask_subgraph/Gather"
        self._tables = self._rotary_tables()
        self._positions = None if self.attention == "fused rotary" else self._position_ids()
        self._masks = self._square_mask(mask) if self.attention == "multi-head" else self._lengths(mask)
        x = self._op("Gather", self._weight("model.embed_tokens"), ids)
        for index in range(2):
            layer = f"model.layers.{index}"
            mixed = self._attention(self._norm(f"{layer}.input_layernorm", x), index)
            x = self._op("Add", x, self._linear(f"{layer}.self_attn.o_proj", mixed))
            h = self._norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self._linear(f"{layer}.mlp.{name}_proj", h) for name in ("gate", "up"))
            gated = self._op("Mul", self._op("Mul", gate, self._op("Sigmoid", gate)), up)
            x = self._op("Add", x, self._linear(f"{layer}.mlp.down_proj", gated))
        logits = self._linear("lm_head", self._norm("model.norm", x))
        add_output(graph, logits, "logits", "batch_size", "sequence_length", 300, dtype=self._type)
        return ir.Model(graph, ir_version=7, producer_name=self.producer)

    def _op(self, kind, *inputs, **attributes):
        return op(self._graph, kind, *inputs, **attributes)

    def _initializer(self, name, array):
        tensor = ir.tensor(np.ascontiguousarray(array, self._float), name=name)
        self._graph.register_initializer(ir.val(name, self._type, array.shape, const_value=tensor))
        return self._graph.initializers[name]

    def _weight(self, name):
        return self._initializer(name, self._known[f"{name}.weight"])

    def _linear(self, name, x):
        return self._op("MatMul", x, self._initializer(name, self._known[f"{name}.weight"].T))

    def _norm(self, name, x):
        return self._op("SimplifiedLayerNormalization", x, self._weight(name), epsilon=1e-5, axis=-1, stash_type=1)

    def _rotary_tables(self):
        magnitude = self.context / THRESHOLD if self.tables == "if, overscaled" else None
        short = self._turns("short_factor", THRESHOLD, magnitude)
        long = self._turns("long_factor", self.context, magnitude)
        if not self.tables.startswith("if"):
            turns = np.concatenate([short, long]) if self.tables == "stacked" else long
            return [self._initializer("cos_cache", turns.real), self._initializer("sin_cache", turns.imag)]
        branches = {}
        for name, turns in {"then_branch": long, "else_branch": short}.items():
            body = branches[name] = ir.Graph([], [], nodes=[], name=name)
            for kind, table in {"cos": turns.real, "sin": turns.imag}.items():
                made = op(body, "Constant", value=ir.tensor(np.ascontiguousarray(table, self._float)))
                add_output(body, made, f"{kind}_{name}", *table.shape, dtype=self._type)
        tables = [ir.val(name, self._type, ["max_sequence_length", "pairs"]) for name in ("cos_cache", "sin_cache")]
        self._graph.append(ir.node("If", [self._op("Greater", self._total, THRESHOLD)], branches, outputs=tables))
        return tables

    def _position_ids(self):
        positions = add_input(self._graph, "position_ids", INT64, "batch_size", "sequence_length")
        if self.tables == "stacked":
            is_long = self._op("GreaterOrEqual", self._op("ReduceMax", positions, keepdims=0), THRESHOLD)
            return self._op("Add", self._op("Mul", self._op("Cast", is_long, to=INT64), THRESHOLD), positions)
        return self._op("Reshape", positions, self._op("Concat", [-1], self._op("Unsqueeze", self._count, [0]), axis=0))

    def _lengths(self, mask):
        last = self._op("Sub", self._op("ReduceSum", mask, [1]), [1])
        return [self._op("Cast", last, to=INT32), self._op("Cast", self._total, to=INT32)]

    def _square_mask(self, mask):
        """[batch, heads, tokens, total], but only for a prompt or one token: its causal part is [tokens, tokens]."""
        lowest, zero = np.finfo(self._float).min, self._float(0)
        places = self._op("Range", 0, self._count, 1)
        causal = self._op("Where", self._op("Greater", places, self._op("Unsqueeze", places, [1])), lowest, zero)
        padding = self._op("Where", self._op("Equal", self._op("Unsqueeze", mask, [1, 2]), 0), lowest, zero)
        return self._op("Concat", *[self._op("Add", padding, causal)] * HEADS, axis=1)

    def _attention(self, x, index):
        q, k, v = (self._linear(f"model.layers.{index}.self_attn.{name}_proj", x) for name in "qkv")
        if self._positions is not None:
            q, k = (self._op("RotaryEmbedding", y, self._positions, *self._tables, domain=_CONTRIB) for y in (q, k))
        past, total = (("batch_size", self.kv_heads, f"{name}_sequence_length", DIM) for name in ("past", "total"))
        kinds = ("key", "value")
        pasts = [add_input(self._graph, f"past_key_values.{index}.{kind}", self._type, *past) for kind in kinds]
        y, *presents = outputs = [ir.val(f"{name}{index}") for name in "ykv"]
        settings = {"num_heads": HEADS, "scale": DIM**-0.5}
        if self.attention != "multi-head":
            kind, tables = "GroupQueryAttention", self._tables if self._positions is None else [None, None]
            inputs = [q, k, v, *pasts, *self._masks, *tables]
            settings |= {"kv_num_heads": self.kv_heads, "do_rotary": int(self._positions is None)}
            settings |= {"local_window_size": self.window or -1} if self.writes_window else {}
        elif self.kv_heads == HEADS:
            kind, inputs = "MultiHeadAttention", [q, k, v, None, None, self._masks, *pasts]
        else:
            presents = [self._appended(*pair) for pair in zip(pasts, (k, v), strict=True)]
            kind, inputs = "MultiHeadAttention", [q, *map(self._repeated, presents), None, None, self._masks]
            outputs = [y]
        self._graph.append(ir.node(kind, inputs, settings, domain=_CONTRIB, outputs=outputs))
        for name, present in zip(kinds, presents, strict=True):
            add_output(self._graph, present, f"present.{index}.{name}", *total, dtype=self._type)
        return y

    def _appended(self, past, x):
        heads = self._op("Transpose", self._op("Reshape", x, [0, 0, self.kv_heads, DIM]), perm=[0, 2, 1, 3])
        return self._op("Concat", past, heads, axis=2)

    def _repeated(self, present):
        copies = self._op("Expand", self._op("Unsqueeze", present, [2]), [1, 1, HEADS // self.kv_heads, 1, 1])
        by_token = self._op("Transpose", self._op("Reshape", copies, [0, HEADS, -1, DIM]), perm=[0, 2, 1, 3])
        return self._op("Reshape", by_token, [0, 0, HIDDEN])


def assert_fast(model, kernels):
    """It writes its cache in place, reads a prompt in chunks, and has any long rope's tables as inputs."""
    decoder = parts_of(model).decoder
    assert decoder.prepared.obstacle is None
    assert not decoder.manifest.single_steps
    assert bool(decoder.tables[True]) == bool(decoder.manifest.long_rope)
    assert "direct lengths" in decoder.prepared.rewrites
    if kernels != "stock":
        assert {"native matmuls", "native attention"} <= set(decoder.prepared.rewrites)


def walk_across(model, edge, tokens, rows, check):
    """Steps, chunks and rewinds across that length, and a batch with rows on both sides of it."""
    sequence = model.sequence(tokens[: edge - 6])
    for length in edge + np.array([-6, -1, 0, 1, 2, 9, 4, -3, 5, 0, 1]):
        if length < len(sequence):
            sequence.rewind(to=int(length))
        elif length > len(sequence):
            sequence.append(tokens[len(sequence) : length])
        check(sequence.logits(), rows[length - 1])
    sequence.append(tokens[edge + 1 : edge + 4])
    check(model.logits([sequence, model.sequence(tokens[:5])]), rows[[edge + 3, 4]])
