"""Tiny image models in each family and layout, and a plain reference for them.

The decoder is the tiny Llama. The other graphs are made by hand, with the signatures of published exports.
"""

import json
import shutil

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

import genloop
from tests.support.tiny import CONFIG, TEMPLATE, byte_level_tokenizer, random_weights, write_checkpoint

SIDE, PATCH, ROWS, HIDDEN = 16, 8, 4, CONFIG["hidden_size"]  # a tile has 2 x 2 patches
TOKENS = ["<image>", "<|image|>", "<fake_token_around_image>", "<global-img>"]
TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
IMAGE, PHI_IMAGE = 267, 268
PARTS_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant:"
)
TYPES = {"fp32": TensorProto.FLOAT, "fp16": TensorProto.FLOAT16, "bf16": TensorProto.BFLOAT16}
ROLES = ("vision", "embedding", "decoder")
FILES = {
    "genai": ("vision.onnx", "embedding.onnx", "model.onnx"),
    "transformers.js": ("onnx/vision_encoder.onnx", "onnx/embed_tokens.onnx", "onnx/decoder_model_merged.onnx"),
    "mobius": ("vision_encoder/model.onnx", "embedding/model.onnx", "decoder/model.onnx"),
}
_PREPROCESSORS = {
    "idefics3": {"size": {"longest_edge": 2 * SIDE}, "max_image_size": {"longest_edge": SIDE}},
    "llava": {"size": {"shortest_edge": SIDE}, "crop_size": {"height": SIDE, "width": SIDE}},
    "idefics": {"image_size": SIDE},
}


def picture(seed=0, width=40, height=30):
    """Large patches of colour, so that pictures differ at any resolution."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return colours[np.arange(height) * 3 // height][:, np.arange(width) * 4 // width]


class _Graph:
    def __init__(self, precision):
        self.type, self._nodes, self._inputs, self._weights = TYPES[precision], [], [], []

    def input(self, name, shape, kind=None):
        self._inputs.append(helper.make_tensor_value_info(name, kind or self.type, shape))
        return name

    def op(self, kind, *inputs, **attributes):
        """An input that is no name becomes a weight."""
        names = [value if isinstance(value, str) else self._weight(np.asarray(value)) for value in inputs]
        self._nodes.append(helper.make_node(kind, names, [f"value{len(self._nodes)}"], **attributes))
        return self._nodes[-1].output[0]

    def _weight(self, array):
        array = array.astype(helper.tensor_dtype_to_np_dtype(self.type)) if array.dtype.kind == "f" else array
        self._weights.append(numpy_helper.from_array(array, f"weight{len(self._weights)}"))
        return self._weights[-1].name

    def model(self, name, shape):
        """The last node gives the output."""
        self._nodes[-1].output[0] = name
        output = helper.make_tensor_value_info(name, self.type, shape)
        graph = helper.make_graph(self._nodes, name, self._inputs, [output], self._weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def _tile_encoder(precision, masked, gain):
    graph, axes = _Graph(precision), ["batch_size", "num_images"] if masked else ["tiles"]
    pixels = graph.op("Reshape", graph.input("pixel_values", [*axes, 3, SIDE, SIDE]), [-1, 3, SIDE, SIDE])
    if masked:
        mask = graph.op(
            "Cast", graph.input("pixel_attention_mask", [*axes, SIDE, SIDE], TensorProto.BOOL), to=graph.type
        )
        pixels = graph.op("Mul", pixels, graph.op("Reshape", mask, [-1, 1, SIDE, SIDE]))
    patches = graph.op("Reshape", pixels, [0, 3, 2, PATCH, 2, PATCH])
    patches = graph.op("Reshape", graph.op("Transpose", patches, perm=[0, 2, 4, 1, 3, 5]), [0, ROWS, -1])
    graph.op("MatMul", patches, np.random.default_rng(1).normal(0, 0.03, (3 * PATCH**2, HIDDEN)) * gain)
    return graph.model("image_features", ["tiles", ROWS, HIDDEN])


def _phi_encoder(precision, of_2024):
    """For one image: 144 rows for each of its tiles that is no padding, then the line ends and the separator."""
    graph, rng = _Graph(precision), np.random.default_rng(1)
    shape = [1, 17, 3, 336, 336] if of_2024 else ["num_images", "max_num_crops", 3, "height", "width"]
    tiles = graph.op("Reshape", graph.input("pixel_values", shape), [-1, 3, 336, 336])
    grid = graph.op("Div", graph.op("Reshape", graph.input("image_sizes", [shape[0], 2], TensorProto.INT64), [2]), 336)
    tiles = graph.op("Slice", tiles, [0], graph.op("Add", graph.op("ReduceProd", grid), 1))
    points = graph.op("Slice", tiles, [14, 14], [336, 336], [2, 3], [28, 28])
    points = graph.op("Reshape", graph.op("Transpose", points, perm=[0, 2, 3, 1]), [-1, 3])
    ends = graph.op("Add", graph.op("Mul", graph.op("Gather", grid, [0, 0]), [12, 0]), [13, 1])
    rows = graph.op("MatMul", points, rng.normal(0, 0.2, (3, HIDDEN)))
    rows = graph.op("Concat", rows, graph.op("Tile", rng.normal(0, 0.3, (1, HIDDEN)), ends), axis=0)
    if of_2024:
        graph.op("Unsqueeze", rows, [0])
        return graph.model("visual_features", [1, "num_image_tokens", HIDDEN])
    return graph.model("image_features", ["num_image_tokens", HIDDEN])


def _embedding(precision, merges):
    """`merges` says where, if anywhere, the graph itself puts features."""
    graph, table = _Graph(precision), random_weights(CONFIG)["model.embed_tokens.weight"]
    ids = graph.input("input_ids", ["batch_size", "sequence_length"], TensorProto.INT64)
    embeds = graph.op("Gather", table, graph.op("Max", ids, 0))
    if merges == "image tokens":  # mobius picks rows by counting, from features and a row of zeros
        marked, features = graph.op("Equal", ids, IMAGE), graph.input("image_features", ["num_image_tokens", HIDDEN])
        counts = graph.op("CumSum", graph.op("Cast", marked, to=TensorProto.INT64), 1)
        rows = graph.op(
            "Gather", graph.op("Concat", features, np.zeros((1, HIDDEN)), axis=0), graph.op("Sub", counts, 1)
        )
        graph.op("Where", graph.op("Unsqueeze", marked, [-1]), rows, embeds)
    elif merges == "negative ids":
        places = graph.op("Transpose", graph.op("NonZero", graph.op("Less", ids, 0)))
        graph.op("ScatterND", embeds, places, graph.input("image_features", ["num_image_tokens", HIDDEN]))
    return graph.model("inputs_embeds", ["batch_size", "sequence_length", HIDDEN])


def _decoder(path, cross):
    """Takes embeddings in place of ids, or else adds to each token the mean features of the images that it sees."""
    model = onnx.load(path)
    graph = model.graph
    index, lookup = next((i, node) for i, node in enumerate(graph.node) if "input_ids" in node.input)
    kind, embeds = next(w.data_type for w in graph.initializer if w.name == lookup.input[0]), lookup.output[0]
    tokens = ["batch_size", "sequence_length"]
    if cross:
        lookup.output[0] = "text"
        graph.input.append(helper.make_tensor_value_info("image_features", kind, [1, "images", ROWS, HIDDEN]))
        graph.input.append(helper.make_tensor_value_info("image_attention_mask", 7, [*tokens, "images"]))
        graph.initializer.append(numpy_helper.from_array(np.array([2]), "rows_axis"))
        nodes = [
            helper.make_node("ReduceMean", ["image_features", "rows_axis"], ["means"], keepdims=0),
            helper.make_node("Cast", ["image_attention_mask"], ["weights"], to=kind),
            helper.make_node("MatMul", ["weights", "means"], ["seen"]),
            helper.make_node("Add", ["text", "seen"], [embeds]),
        ]
        for offset, node in enumerate(nodes, 1):
            graph.node.insert(index + offset, node)
        return model
    graph.initializer.remove(next(weight for weight in graph.initializer if weight.name == lookup.input[0]))
    graph.node.remove(lookup)
    for node in graph.node:
        node.input[:] = ["inputs_embeds" if name == embeds else name for name in node.input]
    graph.input[0].CopyFrom(helper.make_tensor_value_info("inputs_embeds", kind, [*tokens, HIDDEN]))
    return model


def _transforms(*attributes):
    return {"processor": {"transforms": [{"operation": {"attrs": each}} for each in attributes]}}


def write_pipeline(
    folder,
    family="idefics3",
    layout="genai",
    *,
    precisions=("fp32",) * 3,
    of_2024=False,
    gain=1,
    tokenizer=None,
    **text,
):
    """`family` is idefics3, llava, phi3v or idefics. `precisions` are in the order of `ROLES`.

    `text` replaces entries of the decoder's config.
    """
    if tokenizer is None:
        (tokenizer := byte_level_tokenizer()).add_special_tokens(TOKENS)
    phi, config = family == "phi3v", CONFIG | {"max_position_embeddings": 2000 if family == "phi3v" else 700} | text
    source = write_checkpoint(
        folder / "text", tokenizer=tokenizer, template=TEMPLATE if phi else PARTS_TEMPLATE, **config
    )
    device = "cpu" if precisions[2] == "fp32" else "cuda"
    converted = genloop.convert(source, source / "onnx", precision=precisions[2], device=device)
    merges = "negative ids" if phi and not of_2024 else "image tokens" if layout == "mobius" else None
    masked = (family, layout) == ("idefics3", "transformers.js")
    graphs = {
        "vision": _phi_encoder(precisions[0], of_2024) if phi else _tile_encoder(precisions[0], masked, gain),
        "embedding": None if family == "idefics" else _embedding(precisions[1], merges),
        "decoder": _decoder(converted / "model.onnx", cross=family == "idefics"),
    }
    genai = json.loads((converted / "genai_config.json").read_text())
    for role, name in zip(ROLES, FILES[layout], strict=True):
        if graphs[role]:
            (folder / name).parent.mkdir(exist_ok=True)
            onnx.save(graphs[role], folder / name)
            genai["model"].setdefault(role, {})["filename"] = name
    genai["model"]["type"] = family
    configs = {} if layout == "transformers.js" else {"genai_config": genai}
    if phi:  # these two kinds of folder have none of transformers' configs
        configs["processor_config"] = _transforms({"color_space": "BGR"}, {"num_crops": 4})
    elif layout == "mobius":
        configs["processor_config"] = _transforms({"height": 448}, {"mean": [0.4, 0.5, 0.6], "std": [0.5] * 3})
    else:
        configs["config"] = {"model_type": family, "text_config": config}
        configs["preprocessor_config"] = _PREPROCESSORS[family]
        configs["processor_config"] = {"image_seq_len": ROWS}
    for name, value in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(value))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    shutil.rmtree(source)
    return folder


class PlainVision:
    """Unbound `session.run`s of an fp32 pipeline's files as they are, with no cache.

    `placed` maps a position to its features, so appending shifts the keys, and a rewind drops those past the end.
    """

    def __init__(self, folder, layout="genai"):
        paths = [folder / name for name in FILES[layout]]
        self._vision, self._embedding, self._decoder = (
            ort.InferenceSession(path, providers=["CPUExecutionProvider"]) if path.exists() else None for path in paths
        )

    def placed(self, inputs, start=0):
        ids, declared = np.ravel(inputs["input_ids"]), self._vision.get_inputs()
        if "pixel_values" not in inputs:
            return {}
        pixels = np.array(inputs["pixel_values"], np.float32, order="C")
        if "image_sizes" in inputs:
            if declared[0].shape[1] == 17:
                pixels = np.pad(pixels, [(0, 0), (0, 17 - pixels.shape[1]), (0, 0), (0, 0), (0, 0)])
            pairs = zip(pixels[:, None], np.array(inputs["image_sizes"])[:, None], strict=True)
            images = [self._vision.run(None, {"pixel_values": p, "image_sizes": s})[0] for p, s in pairs]
            positions = np.concatenate([np.flatnonzero(ids == -1 - index) for index in range(len(images))])
            rows = np.concatenate([image.reshape(-1, HIDDEN) for image in images])
        else:
            feeds = {"pixel_values": pixels.reshape(-1, *pixels.shape[-3:]) if len(declared) == 1 else pixels}
            feeds |= {arg.name: np.array(inputs[arg.name], bool) for arg in declared[1:]}
            rows, positions = self._vision.run(None, feeds)[0], np.flatnonzero(ids == IMAGE)
            rows = rows.reshape(-1, rows.shape[-1]) if self._embedding else rows
        return dict(zip((start + positions).tolist(), rows, strict=True))

    def logits(self, tokens, placed=None, mask=None):
        """[len(tokens), vocab]. With cross-attention, a token sees the latest image unless `mask` says otherwise."""
        ids = np.array([tokens], np.int64).reshape(1, -1)
        placed = {position: rows for position, rows in sorted((placed or {}).items()) if position < ids.size}
        known = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        if self._embedding:
            if len(self._embedding.get_inputs()) == 2:  # the graph's own merge is the reference
                return self._decoded(known, self._own_merge(ids, placed))
            embeds = self._embedding.run(None, {"input_ids": ids})[0]
            embeds[0, list(placed)] = np.reshape(list(placed.values()), (-1, embeds.shape[-1]))
            return self._decoded(known, embeds)
        latest = np.cumsum(np.isin(np.arange(ids.size), list(placed)))[:, None] == np.arange(max(len(placed), 1)) + 1
        known["image_features"] = np.array([list(placed.values()) or [np.zeros((ROWS, HIDDEN))]], np.float32)
        known["image_attention_mask"] = np.array([latest] if mask is None else mask, np.int64)
        return self._decoded(known, None)

    def _own_merge(self, ids, placed):
        """An image token that stands for no image is looked up like any token."""
        marked, rows = np.where(ids == IMAGE, 0, ids), np.array(list(placed.values()), np.float32).reshape(-1, HIDDEN)
        marked[0, list(placed)] = -1 if self._vision.get_inputs()[-1].name == "image_sizes" else IMAGE
        embeds = self._embedding.run(None, {"input_ids": marked, "image_features": rows})[0]
        embeds[(ids == IMAGE) & (marked == 0)] = random_weights(CONFIG)["model.embed_tokens.weight"][IMAGE]
        return embeds

    def _decoded(self, known, embeds):
        empty = np.zeros((1, CONFIG["num_key_value_heads"], 0, HIDDEN // CONFIG["num_attention_heads"]), np.float32)
        feeds = {
            arg.name: (known | {"inputs_embeds": embeds}).get(arg.name, empty) for arg in self._decoder.get_inputs()
        }
        return self._decoder.run(["logits"], feeds)[0][0]

    def of(self, inputs, more=()):
        """The logits of those inputs, followed by more tokens."""
        return self.logits([*np.ravel(inputs["input_ids"]), *more], self.placed(inputs))

    def greedy(self, inputs, count):
        tokens = []
        while len(tokens) < count and CONFIG["eos_token_id"] not in tokens:
            tokens.append(int(self.of(inputs, tokens)[-1].argmax()))
        return tuple(tokens)
