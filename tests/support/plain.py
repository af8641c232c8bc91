"""The reference for what a graph computes: one unbound `session.run` of the file as it is, with no cache."""

import json

import numpy as np
import onnxruntime as ort


class PlainModel:
    def __init__(self, folder):
        self._session = ort.InferenceSession(str(folder / "model.onnx"), providers=["CPUExecutionProvider"])
        self._decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]

    def logits(self, tokens):
        """[len(tokens), vocab]"""
        ids = np.array([tokens], np.int64)
        empty = np.zeros((1, self._decoder["num_key_value_heads"], 0, self._decoder["head_size"]), np.float32)
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        feeds = {arg.name: known.get(arg.name, empty) for arg in self._session.get_inputs()}
        return self._session.run(["logits"], feeds)[0][0]


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
