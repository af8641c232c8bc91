"""A small decoder that is spelt out as tracing exporters do it, with a cache that grows by Concat."""

import json
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from tests.support.kinds import DIM, FLOAT, HEADS, HIDDEN, KV_HEADS, add_input, add_output, op
from tests.support.tiny import byte_level_tokenizer

VOCAB, CONTEXT, INT64 = 300, 600, ir.DataType.INT64
CONFIG = {"model_type": "llama", "vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "eos_token_id": 2}
CONFIG |= {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
_TURN, _END = [0, 2, 1, 3], 2**63 - 1


@dataclass
class Traced:
    window: int = 0  # of the second layer
    block: int = 0  # tokens see only their own block of this many
    causal: bool = True
    scale: float = 0.25
    softcap: float = 0.0
    clip: float = 0.0
    keeps: int = 0  # attends to only so many of the last keys, by cutting them
    interleaved: bool = False
    backwards: bool = False  # the queries are rotated the other way
    stretch: int = 0  # past this length, positions are halved
    fused: bool = False  # opset 23's Attention and RotaryEmbedding
    bookkeeping: bool = False  # takes cache_position and num_logits_to_keep, and int32 ids
    cross: str = ""  # "given" takes the encoder's keys and values, and "computed" its states
    past: bool = True

    def model(self):
        graph = self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 23 if self.fused else 18}, name="traced")
        self._random = np.random.default_rng(0)
        ids = add_input(graph, "input_ids", ir.DataType.INT32 if self.bookkeeping else INT64, "batch", "tokens")
        shape = "batch", KV_HEADS, "past", DIM
        names = [f"past_key_values.{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
        pasts = [add_input(graph, name, FLOAT, *shape) if self.past else None for name in names]
        x = self.op("Gather", self._weight(VOCAB, HIDDEN), ids)
        start = self._size(pasts[0], 2) if self.past else self.op("Constant", value=ir.tensor(np.int64(0)))
        self._total = self.op("Add", start, self._size(x, 1))
        self._places = self.op("Range", start, self._total, 1)
        if self.bookkeeping:
            self._places = add_input(graph, "cache_position", INT64, "tokens")
        for layer in range(2):
            mixed = self._attention(self._norm(x), layer, pasts[2 * layer : 2 * layer + 2])
            x = self.op("Add", x, self._linear(mixed, HIDDEN))
            x = self.op("Add", x, self._linear(self._gelu(self._linear(self._norm(x), HIDDEN)), HIDDEN))
        if self.cross:
            x = self.op("Add", x, self._cross_attention(x))
        if self.bookkeeping:
            first = self.op("Unsqueeze", self.op("Neg", add_input(graph, "num_logits_to_keep", INT64)), [0])
            x = self.op("Slice", x, first, [_END], [1])
        add_output(graph, self._linear(self._norm(x), VOCAB), "logits", "batch", "tokens", VOCAB)
        graph.outputs.insert(0, graph.outputs.pop())
        return ir.Model(graph, ir_version=10)

    def op(self, kind, *inputs, **attributes):
        return op(self._graph, kind, *inputs, **attributes)

    def _weight(self, *shape):
        name, array = f"weight{len(self._graph.initializers)}", self._random.normal(0, 0.2, shape).astype(np.float32)
        self._graph.register_initializer(ir.val(name, FLOAT, shape, const_value=ir.tensor(array, name=name)))
        return self._graph.initializers[name]

    def _size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), axis)

    def _linear(self, x, width):
        return self.op("MatMul", x, self._weight(HIDDEN, width))

    def _norm(self, x):
        mean = self.op("ReduceMean", self.op("Pow", x, np.float32(2)), [-1])
        inverse = self.op("Div", np.float32(1), self.op("Sqrt", self.op("Add", mean, np.float32(1e-3))))
        return self.op("Mul", self.op("Add", self._weight(HIDDEN), np.float32(1)), self.op("Mul", x, inverse))

    def _gelu(self, x):
        step = self.op("Add", self.op("Erf", self.op("Div", x, np.float32(2**0.5))), np.float32(1))
        return self.op("Mul", self.op("Mul", x, step), np.float32(0.5))

    def _heads(self, x, count):
        return self.op("Transpose", self.op("Reshape", self._linear(x, count * DIM), [0, 0, -1, DIM]), perm=_TURN)

    def _joined(self, x):
        return self.op("Reshape", self.op("Transpose", x, perm=_TURN), [0, 0, -1])

    def _rotated(self, x, sign=1):
        frequencies = (100.0 ** -np.linspace(0, 1, DIM // 2)).astype(np.float32)
        if self.fused:
            angles = np.outer(np.arange(CONTEXT, dtype=np.float32), frequencies)
            rows = self.op("Concat", self.op("Unsqueeze", self._size(x, 0), [0]), [1], axis=0)
            return self.op("RotaryEmbedding", x, np.cos(angles), np.sin(angles), self.op("Expand", self._places, rows))
        places = self.op("Cast", self.op("Unsqueeze", self._places, [1]), to=FLOAT)
        if self.stretch:
            is_long = self.op("Greater", self._total, self.stretch)
            places = self.op("Where", is_long, self.op("Mul", places, np.float32(0.5)), places)
        angles = self.op("Mul", places, np.repeat(frequencies, 2) if self.interleaved else np.tile(frequencies, 2))
        pairs = self.op("Reshape", x, [0, 0, 0, -1, 2] if self.interleaved else [0, 0, 0, 2, -1])
        axis = 4 if self.interleaved else 3
        first, second = (self.op("Slice", pairs, [at], [at + 1], [axis]) for at in (0, 1))
        halves = (self.op("Neg", second), first) if sign > 0 else (second, self.op("Neg", first))
        turned = self.op("Reshape", self.op("Concat", *halves, axis=axis), [0, 0, 0, DIM])
        straight = self.op("Mul", x, self.op("Cos", angles))
        return self.op("Add", straight, self.op("Mul", turned, self.op("Sin", angles)))

    def _mask(self, layer):
        queries, keys = self.op("Unsqueeze", self._places, [1]), self.op("Range", 0, self._total, 1)
        seen = self.op("LessOrEqual", keys, queries)
        if self.window and layer:
            seen = self.op("And", seen, self.op("Greater", keys, self.op("Sub", queries, self.window)))
        if self.block:
            seen = self.op("And", seen, self.op("Equal", *(self.op("Div", x, self.block) for x in (keys, queries))))
        return self.op("Where", seen, np.float32(0), np.float32(-np.inf))

    def _attention(self, x, layer, pasts):
        q = self._rotated(self._heads(x, HEADS), -1 if self.backwards else 1)
        new = self._rotated(self._heads(x, KV_HEADS)), self._heads(x, KV_HEADS)
        if self.fused:
            y, *presents = results = [ir.val(f"{name}{layer}") for name in "ykv"]
            self._graph.append(ir.node("Attention", [q, *new, self._mask(layer), *pasts], outputs=results))
        else:
            presents = [self.op("Concat", *pair, axis=2) for pair in zip(pasts, new, strict=True)] if self.past else new
            y = self._spelt_out(q, *presents, self._mask(layer) if self.causal else None)
        for kind, present in zip(("key", "value"), presents, strict=True):
            add_output(self._graph, present, f"present.{layer}.{kind}", "batch", KV_HEADS, "total", DIM)
        return self._joined(y)

    def _spelt_out(self, q, k, v, mask):
        if self.keeps:
            k, v = (self.op("Slice", x, [-self.keeps], [_END], [2]) for x in (k, v))
            mask = self.op("Slice", mask, [-self.keeps], [_END], [1])
        k, v = (self.op("Expand", self.op("Unsqueeze", x, [2]), [1, 1, HEADS // KV_HEADS, 1, 1]) for x in (k, v))
        k, v = (self.op("Reshape", x, [0, HEADS, -1, DIM]) for x in (k, v))
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        scores = self.op("Mul", scores, np.float32(self.scale))
        if self.softcap:
            cap = np.float32(self.softcap)
            scores = self.op("Mul", self.op("Tanh", self.op("Div", scores, cap)), cap)
        if self.clip:
            scores = self.op("Min", scores, np.float32(self.clip))
        return self.op("MatMul", self.op("Softmax", self.op("Add", scores, mask) if mask else scores), v)

    def _cross_attention(self, x):
        q, shape = self._heads(x, HEADS), ("batch", KV_HEADS, "frames", DIM)
        states = add_input(self._graph, "encoder_hidden_states", FLOAT, "batch", "frames", HIDDEN)
        pair = []
        for kind in ("key", "value"):
            pair.append(self._heads(states, KV_HEADS))
            if self.cross == "given":
                pair[-1] = add_input(self._graph, f"past_key_values.0.encoder.{kind}", FLOAT, *shape)
            else:
                add_output(self._graph, pair[-1], f"present.0.encoder.{kind}", *shape)
        return self._joined(self._spelt_out(q, *pair, None))


def encoder():
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="encoder")
    table = np.random.default_rng(1).normal(0, 1, (VOCAB, HIDDEN)).astype(np.float32)
    states = op(graph, "Gather", table, add_input(graph, "input_ids", INT64, "batch", "frames"))
    add_output(graph, states, "last_hidden_state", "batch", "frames", HIDDEN)
    return ir.Model(graph, ir_version=10)


def merged(first, later):
    """One graph that picks between the two by `use_cache_branch`, with their weights outside the If."""
    graph = ir.Graph([], [], nodes=[], opset_imports=later.opset_imports, name="merged")
    outer = {}
    for branch in (later.graph, first.graph):
        for value in [*branch.inputs, *branch.initializers.values()]:
            if value.name not in outer:
                outer[value.name] = copy = ir.val(value.name, value.dtype, value.shape, const_value=value.const_value)
                graph.inputs.append(copy) if value.const_value is None else graph.register_initializer(copy)
            value.replace_all_uses_with(outer[value.name])
        branch.inputs.clear()
        branch.initializers.clear()
    for value in first.graph.outputs[len(later.graph.outputs) :]:  # later passes give these empty
        empty = op(later.graph, "Constant", value=ir.tensor(np.zeros((0, KV_HEADS, 1, DIM), np.float32)))
        add_output(later.graph, empty, value.name, *value.shape)
    outputs = [ir.val(value.name, value.dtype, value.shape) for value in first.graph.outputs]
    switch = add_input(graph, "use_cache_branch", ir.DataType.BOOL, 1)
    graph.append(ir.node("If", [switch], {"then_branch": later.graph, "else_branch": first.graph}, outputs=outputs))
    graph.outputs.extend(outputs)
    return ir.Model(graph, ir_version=10)


def write_export(folder, graphs, **config):
    """`graphs` has the models by their paths in `folder`."""
    for name, model in graphs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        ir.save(model, folder / name)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def run_plainly(model, **feeds):
    """The first output's first row, by one `session.run` with empty pasts."""
    session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])
    empty = np.zeros((1, KV_HEADS, 0, DIM), np.float32)
    return session.run(None, {arg.name: feeds.get(arg.name, empty) for arg in session.get_inputs()})[0][0]
