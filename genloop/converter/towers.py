"""Vision transformers: SigLIP's, and CLIP's, which adds a class token and a first norm."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from genloop.converter.config import Config
from genloop.converter.format import MAX_LAYERS
from genloop.converter.layers import Layers, ResidualStream, activation

TOWER = "vision_model"  # the module's name
_SIZES = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "num_channels": 3,
    "image_size": 224,
}
SIGLIP = _SIZES | {"patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
CLIP = _SIZES | {"patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}


class Tower:
    def __init__(self, config: Config, class_token: bool = False) -> None:
        self.width = config.size("hidden_size")
        self.depth = config.size("num_hidden_layers")
        self._pixels = config.size("image_size")
        self._patch = config.size("patch_size")
        self.side = self._pixels // self._patch  # in patches
        self.rows = self.side**2 + int(class_token)
        self._class_token = class_token
        self._heads = self.width // config.quotient("hidden_size", "num_attention_heads")
        self._inner = config.size("intermediate_size")
        self._epsilon = config.number("layer_norm_eps")
        self._activation = activation(config, "hidden_act")
        config.refuse("is_causal")
        if config.size("num_channels") != 3:
            raise config.unsupported(f"pictures with {config.get('num_channels')} channels (num_channels)")
        if not self.side:
            raise config.damaged("patch_size is larger than image_size")
        if self.depth > MAX_LAYERS:
            raise config.damaged(f"its vision tower has {self.depth} layers, and the limit is {MAX_LAYERS}")

    def encode(self, layers: Layers) -> ir.Value:
        """`[tiles, rows, width]`, after all the layers and the last norm."""
        stream = self._start(layers)
        for index in layers.each(self.depth):
            self._layer(layers, stream, index)
        return stream.layer_norm(f"{TOWER}.post_layernorm")

    def states(self, layers: Layers, depths: Collection[int]) -> dict[int, ir.Value]:
        """The residual stream after each of these numbers of layers. Deeper layers are left out."""
        stream = self._start(layers)
        states = {}
        for depth in layers.each(max(depths) + 1):
            if depth:
                self._layer(layers, stream, depth - 1)
            if depth in depths:
                states[depth] = stream.total()
        return states

    def _start(self, layers: Layers) -> ResidualStream:
        """Cuts the picture into patches, so that their convolution is a matmul."""
        name = f"{TOWER}.embeddings"
        side = self.side
        patch = self._patch
        x = layers.input("pixel_values", layers.type, "tiles", 3, self._pixels, self._pixels)
        if self._pixels % patch:
            x = layers.slice(layers.slice(x, 2, 0, side * patch), 3, 0, side * patch)
        x = layers.reshape(x, 0, 3, side, patch, side, patch)
        x = layers.op("Transpose", x, perm=[0, 2, 4, 1, 3, 5])  # [tiles, side, side, 3, patch, patch]
        kernel = layers.read(f"{name}.patch_embedding.weight", self.width, 3, patch, patch).reshape(self.width, -1)
        # The kernel is not quantized, since a quantized matmul would round the pixels too.
        x = layers.multiply(layers.reshape(x, 0, side**2, -1), layers.matrix(f"{name}.patch_embedding", kernel, None))
        offsets = layers.read(f"{name}.position_embedding.weight", self.rows, self.width).astype(np.float32)
        if self._class_token:  # prepends a row of zeros, to which `offsets` adds the token
            first = layers.slice(x, 1, 0, 1)  # not Pad, which takes no bfloat16 in the wheels for CUDA 12
            x = layers.op("Concat", layers.op("Sub", first, first), x, axis=1)
            offsets[0] += layers.read(f"{name}.class_embedding", self.width).astype(np.float32)
        else:
            offsets += layers.read(f"{name}.patch_embedding.bias", self.width).astype(np.float32)
        x = layers.op("Add", x, layers.floats(f"{name}.offsets", offsets))
        if self._class_token:
            x = ResidualStream(layers, x, self.width, self._epsilon).layer_norm(f"{TOWER}.pre_layrnorm")
        return ResidualStream(layers, x, self.width, self._epsilon)

    def _layer(self, layers: Layers, stream: ResidualStream, index: int) -> None:
        layer = f"{TOWER}.encoder.layers.{index}"
        x = stream.layer_norm(f"{layer}.layer_norm1")
        stream.add(layers.full_attention(f"{layer}.self_attn", x, self.width, self._heads))
        x = stream.layer_norm(f"{layer}.layer_norm2")
        stream.add(layers.mlp(f"{layer}.mlp", x, self.width, self._inner, self._activation))
