"""Tiny CTC and transducer models in each layout, with NeMo's signatures, and the same models in plain NumPy."""

import json
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from genloop.speech.features import ParakeetFeatures
from tests.support.tiny import sentencepiece_tokenizer

PIECES = ["▁do", "▁re", "▁mi", "fa", "so.", "▁é", "<blk>"]
BLANK, MELS, WIDTH, DURATIONS = len(PIECES) - 1, 80, 8, 4
HERTZ = [400, 800, 1400, 2200, 3300, 5000]  # the note that means each piece, to the tuned model
TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
INT32, INT64, FLOAT = TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT


@dataclass
class Weights:
    loop: str
    listen: np.ndarray  # [mels, width], on the mean of 8 hops
    embed: np.ndarray  # [pieces, width]
    recur: np.ndarray  # [width, width]
    head: np.ndarray  # [width, pieces and durations]
    bias: np.ndarray
    normalize: str = "per_feature"  # only sherpa-onnx can say otherwise


def random_weights(loop):
    rng, outputs = np.random.default_rng(4), len(PIECES) + DURATIONS * (loop == "tdt")
    shapes = (MELS, WIDTH), (len(PIECES), WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)
    listen, embed, recur, head = (rng.normal(size=shape) for shape in shapes)
    return Weights(loop, listen / 5, embed, recur / 2, head, 4.0 * (np.arange(outputs) == BLANK))


def tuned_weights(loop):
    """Hears each note as its piece. As a transducer it says a piece once, so a note must differ from the one before."""
    outputs, listen = len(PIECES) + DURATIONS * (loop == "tdt"), np.zeros((MELS, WIDTH))
    for token in range(BLANK):
        listen[ParakeetFeatures(normalized=False)(melody([token]))[:, 10].argmax(), token] = 0.2
    bias = np.zeros(outputs)
    bias[BLANK], bias[BLANK + 2 : BLANK + 3] = -0.8, 1  # the duration is always 1
    embed, head = -20 * np.eye(len(PIECES), WIDTH) * (np.arange(WIDTH) < BLANK), np.eye(WIDTH, outputs)
    return Weights(loop, listen, embed, np.zeros((WIDTH, WIDTH)), head * (np.arange(outputs) < BLANK), bias, "")


def melody(tokens, seed=0):
    """A note every 0.43 s, over some hiss."""
    time = np.arange(6880) / 16000
    shape = np.clip(np.minimum(time, 0.26 - time) * 50, 0, 1)
    notes = np.concatenate([0.3 * shape * np.sin(2 * np.pi * HERTZ[token] * time) for token in tokens])
    return (notes + np.random.default_rng(seed).normal(0, 0.01, len(notes))).astype(np.float32)


def plain_steps(weights, samples, durations=range(DURATIONS), cap=10, choose=np.argmax):
    """The token, frame and duration of every step, blanks included."""
    features = ParakeetFeatures()(samples).T
    frames = [features[at : at + 8].mean(axis=0) @ weights.listen for at in range(0, len(features) - 7, 8)]
    if weights.loop == "ctc":
        return [(int(choose(frame @ weights.head + weights.bias)), at, 1) for at, frame in enumerate(frames)]
    steps, at, said = [], 0, [BLANK]
    while at < len(frames):
        hidden = cell = np.zeros(WIDTH)
        for token in said:
            cell = cell @ weights.recur * 0.25 + weights.embed[token] + hidden @ weights.recur
            hidden = np.tanh(cell)
        scores = (frames[at] + 3 * hidden) @ weights.head + weights.bias
        token = int(choose(scores[: BLANK + 1]))
        duration = durations[scores[BLANK + 1 :].argmax()] if weights.loop == "tdt" else 0
        steps.append((token, at, duration))
        said += [token] * (token != BLANK)
        at += duration or token == BLANK or sum(step[1] == at for step in steps) == cap
    return steps


def write_parakeet(folder, layout, weights, precision="fp32", suffix="", attends=False, **settings):
    """`precision` is the encoder's. With `attends` it ends in self-attention, which `plain_steps` lacks."""
    folder.mkdir(parents=True, exist_ok=True)
    is_ctc, is_genai, ids = weights.loop == "ctc", layout == "genai", INT64 if layout == "genai" else INT32

    def save(stem, graph, dtype=np.float32, **metadata):
        nodes, inputs, outputs = graph
        tables = vars(weights) | {"three": 3, "quarter": 0.25}
        used = {name for node in nodes for name in node.input}
        constants = [numpy_helper.from_array(np.asarray(v).astype(dtype), k) for k, v in tables.items() if k in used]
        constants += [numpy_helper.from_array(np.array(v), k) for k, v in {"eight": 8, "one": [1]}.items() if k in used]
        declared = ([helper.make_tensor_value_info(*value) for value in each] for each in (inputs, outputs))
        graph = helper.make_graph(nodes, stem, *declared, constants)
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        helper.set_model_props(model, metadata)
        onnx.save(model, folder / f"{stem}{suffix}.onnx")

    encoder = _encoder(is_ctc, helper.np_dtype_to_tensor_dtype(np.dtype(TYPES[precision])), attends)
    decoder, joint = _decoder(ids, is_genai), _joint(len(weights.bias), is_genai)
    listed = "".join(f"{piece} {token}\n" for token, piece in enumerate(PIECES))
    if layout == "onnx-asr":
        save("model" if is_ctc else "encoder-model", encoder, TYPES[precision])
        if not is_ctc:
            inputs, outputs = [joint[1][0], *decoder[1]], [*joint[2], *decoder[2][1:]]
            save("decoder_joint-model", (decoder[0] + joint[0], inputs, outputs))
        (folder / "vocab.txt").write_text(listed, "utf-8")
        (folder / "config.json").write_text(json.dumps({"model_type": f"nemo-conformer-{weights.loop}"} | settings))
        return folder
    metadata = {} if is_genai else {"normalize_type": weights.normalize, "model_type": "EncDecRNNTBPEModel"} | settings
    save("model" if is_ctc else "encoder", encoder, TYPES[precision], **metadata)
    if not is_ctc:
        save("decoder", decoder)
        save("joint" if is_genai else "joiner", joint)
    if not is_genai:
        (folder / "tokens.txt").write_text(listed, "utf-8")
        return folder
    tokenizer = json.loads(sentencepiece_tokenizer(legacy=False).to_str())
    tokenizer |= {"added_tokens": [], "post_processor": None}
    tokenizer["model"] = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in PIECES[:BLANK]]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    sides = {side: {"lstm_hidden_state": f"h_{side}", "lstm_cell_state": f"c_{side}"} for side in ("inputs", "outputs")}
    model = {"type": "parakeet_tdt", "vocab_size": len(PIECES), "blank_id": BLANK, "num_mels": MELS} | settings
    model |= {"encoder": {"filename": "encoder.onnx"}, "decoder": {"filename": "decoder.onnx"} | sides}
    model["joiner"] = {"filename": "joint.onnx", "inputs": {"encoder_outputs": "encoder_outputs"}}
    (folder / "genai_config.json").write_text(json.dumps({"model": model}))
    return folder


def _node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs.split(), [output], **attributes)


def _encoder(is_ctc, dtype, attends):
    nodes = [
        _node("AveragePool", "audio_signal", "pooled", kernel_shape=[8], strides=[8]),
        _node("Transpose", "pooled", "rows", perm=[0, 2, 1]),
        _node("MatMul", "rows listen", "heard" if attends else "frames"),
    ]
    if attends:
        nodes.append(_node("MultiHeadAttention", "heard heard heard", "frames", domain="com.microsoft", num_heads=1))
    inputs = [("audio_signal", dtype, ["batch", MELS, "hops"]), ("length", INT64, ["batch"])]
    if is_ctc:
        nodes += [_node("MatMul", "frames head", "raw"), _node("Add", "raw bias", "logits")]
        nodes.append(_node("LogSoftmax", "logits", "logprobs"))
        return nodes, inputs, [("logprobs", dtype, ["batch", "frames", len(PIECES)])]
    nodes += [_node("Transpose", "frames", "outputs", perm=[0, 2, 1]), _node("Div", "length eight", "encoded_lengths")]
    return nodes, inputs, [("outputs", dtype, ["batch", WIDTH, "frames"]), ("encoded_lengths", INT64, ["batch"])]


def _decoder(ids, shuffled):
    nodes = [
        _node("Gather", "embed targets", "embedded"),
        _node("Mul", "c_inputs quarter", "faded"),
        _node("Add", "faded h_inputs", "state"),
        _node("MatMul", "state recur", "carried"),
        _node("Add", "embedded carried", "c_outputs"),
        _node("Tanh", "c_outputs", "h_outputs"),
        _node("Mul", "h_outputs three", "scaled"),
        _node("Transpose", "scaled", "decoder_outputs", perm=[0, 2, 1]),
        _node("Identity", "target_length", "prednet_lengths"),
    ]
    pasts, presents = ([(f"{s}_{side}", FLOAT, [1, "batch", WIDTH]) for s in "hc"] for side in ("inputs", "outputs"))
    inputs = [("targets", ids, ["batch", "steps"]), ("target_length", ids, ["batch"]), *pasts[:: -1 if shuffled else 1]]
    outputs = [("decoder_outputs", FLOAT, ["batch", WIDTH, "steps"]), ("prednet_lengths", ids, ["batch"]), *presents]
    return nodes, inputs, outputs


def _joint(count, width_last):
    nodes = [
        _node("Transpose", "encoder_outputs", "frame", perm=[0, 1, 2] if width_last else [0, 2, 1]),
        _node("Transpose", "decoder_outputs", "prediction", perm=[0, 1, 2] if width_last else [0, 2, 1]),
        _node("Add", "frame prediction", "sum"),
        _node("MatMul", "sum head", "raw"),
        _node("Add", "raw bias", "logits"),
        _node("Unsqueeze", "logits one", "outputs"),
    ]
    shape = ["batch", "steps", "width"] if width_last else ["batch", WIDTH, "steps"]
    inputs = [(name, FLOAT, shape) for name in ("encoder_outputs", "decoder_outputs")[:: -1 if width_last else 1]]
    return nodes, inputs, [("outputs", FLOAT, ["batch", "frames", "steps", count])]
