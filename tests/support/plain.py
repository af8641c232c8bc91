"""The reference for what a graph computes: one unbound `session.run` of the file as it is, with no cache."""

import functools
import json

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from genloop.runtime.dtypes import dtype_of


class PlainModel:
    """Under a long rope, the row after n tokens is that of a run over n tokens."""

    def __init__(self, folder, long_rope=0):
        self._session = ort.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
        self._decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
        self._threshold = long_rope
        self._folder = folder

    def logits(self, tokens, **inputs):
        """[len(tokens), vocab]"""
        rows = self.output("logits", tokens, **inputs).astype(np.float32)
        if 0 < self._threshold < len(tokens):
            rows[: self._threshold] = self.logits(tokens[: self._threshold], **inputs)
        return rows

    def hidden_states(self, tokens, **inputs):
        """[layers + 1, len(tokens), hidden], for a graph of the converter's."""
        states = np.concatenate(self._opened_up.run(None, self._feeds(tokens, inputs)))
        if 0 < self._threshold < len(tokens):
            states[:, : self._threshold] = self.hidden_states(tokens[: self._threshold], **inputs)
        return states

    @functools.cached_property
    def _opened_up(self):
        return with_hidden_states(self._folder / "model.onnx")

    def output(self, name, tokens, **inputs):
        return self._session.run([name], self._feeds(tokens, inputs))[0][0]

    def _feeds(self, tokens, inputs):
        ids = np.array([tokens], np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        if any(arg.name == "position_ids" and len(arg.shape) == 3 for arg in self._session.get_inputs()):
            known["position_ids"] = np.stack([known["position_ids"]] * 3)  # multimodal rope
        return {arg.name: (known | inputs).get(arg.name, self._blank(arg)) for arg in self._session.get_inputs()}

    def _blank(self, arg):
        cache = (1, self._decoder["num_key_value_heads"], 0, self._decoder["head_size"])
        declared = [axis if isinstance(axis, int) else usual for axis, usual in zip(arg.shape, cache, strict=False)]
        return np.zeros((1, *declared[1:]), dtype_of(arg.type))


def with_hidden_states(path):
    """A session whose outputs are the hidden states. It finds them by the names of the norms' weights."""
    model = ir.external_data.load_to_model(ir.load(path))
    norms = [node for node in model.graph if node.op_type.endswith("LayerNormalization")]
    firsts = ("input_layernorm.weight", "ln_1.weight", "operator_layernorm.weight")
    starts = [node for node in norms if any(value.name.endswith(firsts) for value in node.inputs)]
    states = [node.outputs[3] if node.op_type.startswith("Skip") else node.inputs[0] for node in starts]
    copies = [ir.node("Identity", [value]) for value in (*states, norms[-1].outputs[0])]
    model.graph.extend(copies)
    model.graph.outputs.clear()
    for index, copy in enumerate(copies):
        copy.outputs[0].name, copy.outputs[0].dtype = f"state{index}", ir.DataType.FLOAT
        model.graph.outputs.append(copy.outputs[0])
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), providers=["CPUExecutionProvider"])


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(want, got):
    want, got = log_softmax(want), log_softmax(got)
    return (np.exp(want) * (want - got)).sum(-1).mean()
