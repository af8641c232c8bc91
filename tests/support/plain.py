"""The reference for what a graph computes: one unbound `session.run` of the file as it is, with no cache."""

import json

import numpy as np
import onnxruntime as ort

from genloop.runtime.dtypes import dtype_of


class PlainModel:
    """Under a long rope, the row after n tokens is that of a run over n tokens."""

    def __init__(self, folder, long_rope=0):
        self._session = ort.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
        self._decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
        self._threshold = long_rope

    def logits(self, tokens, **inputs):
        """[len(tokens), vocab]"""
        rows = self.output("logits", tokens, **inputs).astype(np.float32)
        if 0 < self._threshold < len(tokens):
            rows[: self._threshold] = self.logits(tokens[: self._threshold], **inputs)
        return rows

    def output(self, name, tokens, **inputs):
        ids = np.array([tokens], np.int64)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        feeds = {arg.name: (known | inputs).get(arg.name, self._blank(arg)) for arg in self._session.get_inputs()}
        return self._session.run([name], feeds)[0][0]

    def _blank(self, arg):
        cache = (1, self._decoder["num_key_value_heads"], 0, self._decoder["head_size"])
        is_state = all(isinstance(axis, int) for axis in arg.shape[1:])
        return np.zeros((1, *arg.shape[1:]) if is_state else cache, dtype_of(arg.type))


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
