"""Whisper: an encoder that gives each decoder layer's cross-attention keys and values, and the decoder."""

from typing import Any

import numpy as np
import onnx_ir as ir

from genloop.converter.architectures.base import Architecture
from genloop.converter.config import Config
from genloop.converter.conversion import Conversion
from genloop.converter.decoder import CROSS, TOKENS, DecoderBuilder, Dimensions
from genloop.converter.layers import Layers, ResidualStream, activation

_EPSILON = 1e-5
_EMBEDDING = "model.decoder.embed_tokens"


class Whisper(Architecture):
    DEFAULTS = {
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "d_model": 384,
        "encoder_layers": 4,
        "encoder_attention_heads": 6,
        "encoder_ffn_dim": 1536,
        "decoder_layers": 4,
        "decoder_attention_heads": 6,
        "decoder_ffn_dim": 1536,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "activation_function": "gelu",
        "decoder_start_token_id": 50257,
        "tie_word_embeddings": True,
    }
    ALIASES = {
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_key_value_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    }
    ROLES = ("encoder", "decoder")
    renames = {r"(?=(encoder|decoder)\.)": "model."}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        config.refuse("scale_embedding")
        heads = config.size("decoder_attention_heads")
        self.dims = Dimensions(
            vocab=config.size("vocab_size"),
            hidden=config.size("d_model"),
            layers=config.size("decoder_layers"),
            heads=heads,
            kv_heads=heads,
            head_dim=config.quotient("d_model", "decoder_attention_heads"),
            context=config.size("max_target_positions"),
        ).checked(config)
        self._mels = config.size("num_mel_bins")
        self._frames = config.size("max_source_positions")
        self._cross_shape = (1, heads, self._frames, self.dims.head_dim)
        self._activation = activation(config, "activation_function")
        self._encoder_heads = self.dims.hidden // config.quotient("d_model", "encoder_attention_heads")

    def special_tokens(self) -> dict[str, Any]:
        return super().special_tokens() | {"decoder_start_token_id": self.config.get("decoder_start_token_id")}

    def write(self, conversion: Conversion) -> None:
        if self.config.get("tie_word_embeddings"):
            conversion.checkpoint.tie(_EMBEDDING, "proj_out")
        with conversion.stage("encoder") as layers:
            decoder_type = ir.DataType.from_numpy(conversion.target.of("decoder").floats)
            self._cross(layers, self._encode(layers), decoder_type)
        with conversion.stage("decoder") as layers:
            self._decode(layers)

    def _encode(self, layers: Layers) -> ir.Value:
        """From log-mel features, `[1, mels, 2 * frames]`, to `[1, frames, hidden]`."""
        width = self.dims.hidden
        inner = self.config.size("encoder_ffn_dim")
        name = "model.encoder.embed_positions.weight"
        positions = layers.floats(name, layers.read(name, self._frames, width))
        x = layers.input("input_features", layers.type, 1, self._mels, 2 * self._frames)
        x = layers.op("Transpose", x, perm=[0, 2, 1])
        # The first convolution is not quantized, since a quantized matmul would round the features too.
        x = self._convolve(layers, "model.encoder.conv1", x, self._mels, stride=1, bits=None)
        x = self._convolve(layers, "model.encoder.conv2", x, width, stride=2, bits=layers.target.bits)
        stream = ResidualStream(layers, layers.op("Add", x, positions), width, _EPSILON)
        for index in layers.each(self.config.size("encoder_layers")):
            layer = f"model.encoder.layers.{index}"
            x = stream.layer_norm(f"{layer}.self_attn_layer_norm")
            stream.add(layers.full_attention(f"{layer}.self_attn", x, width, self._encoder_heads, key_bias=False))
            x = stream.layer_norm(f"{layer}.final_layer_norm")
            stream.add(layers.mlp(layer, x, width, inner, self._activation))
        return stream.layer_norm("model.encoder.layer_norm")

    def _convolve(
        self, layers: Layers, name: str, x: ir.Value, channels: int, stride: int, bits: int | None
    ) -> ir.Value:
        """A padded convolution of three frames, as a matmul on the three side by side, and its GELU."""
        width = self.dims.hidden
        kernel = layers.read(f"{name}.weight", width, channels, 3).swapaxes(1, 2).reshape(width, -1)
        windows = layers.constant(f"{name}.windows", np.arange(0, 2 * self._frames, stride)[:, None] + np.arange(3))
        # Not Pad, which takes no bfloat16 in the wheels for CUDA 12.
        zeros = layers.floats(f"{name}.padding", np.zeros((1, 1, channels)))
        x = layers.op("Gather", layers.op("Concat", zeros, x, zeros, axis=1), windows, axis=1)
        x = layers.multiply(layers.reshape(x, 0, 0, -1), layers.matrix(name, kernel, bits))
        x = layers.op("Add", x, layers.floats(f"{name}.bias", layers.read(f"{name}.bias", width)))
        return layers.activate("gelu", x)

    def _cross(self, layers: Layers, encoded: ir.Value, dtype: ir.DataType) -> None:
        """Outputs each decoder layer's cross-attention keys and values, `[1, heads, frames, head_dim]`."""
        dims = self.dims
        for index in range(dims.layers):
            for kind in ("key", "value"):
                name = f"model.decoder.layers.{index}.encoder_attn.{kind[0]}_proj"
                x = layers.linear(name, encoded, dims.hidden, dims.hidden, bias=kind == "value")
                x = layers.op("Transpose", layers.reshape(x, 0, 0, dims.heads, dims.head_dim), perm=[0, 2, 1, 3])
                layers.output(CROSS % index + kind, x, *self._cross_shape, dtype=dtype)

    def _decode(self, layers: Layers) -> None:
        dims = self.dims
        width = dims.hidden
        inner = self.config.size("decoder_ffn_dim")
        x = layers.embed(_EMBEDDING, layers.input("input_ids", ir.DataType.INT64, *TOKENS), dims.vocab, width)
        decoder = DecoderBuilder(layers, dims)
        stream = ResidualStream(layers, decoder.add_positions("model.decoder.embed_positions", x), width, _EPSILON)
        for index in layers.each(dims.layers):
            layer = f"model.decoder.layers.{index}"
            name = f"{layer}.self_attn"
            x = stream.layer_norm(f"{name}_layer_norm")
            qkv = layers.joined(name, x, width, ("q_proj", "v_proj"), q_proj=width, k_proj=width, v_proj=width)
            x = decoder.attention(index, [qkv], dims.head_dim**-0.5)
            stream.add(layers.linear(f"{name}.out_proj", x, width, width))
            name = f"{layer}.encoder_attn"
            x = stream.layer_norm(f"{name}_layer_norm")
            k, v = (layers.input(CROSS % index + kind, layers.type, *self._cross_shape) for kind in ("key", "value"))
            x = layers.attend(layers.linear(f"{name}.q_proj", x, width, width), k, v, dims.heads, dims.head_dim)
            stream.add(layers.linear(f"{name}.out_proj", x, width, width))
            x = stream.layer_norm(f"{layer}.final_layer_norm")
            stream.add(layers.mlp(layer, x, width, inner, self._activation))
        tied_to = _EMBEDDING if self.config.get("tie_word_embeddings") else None
        decoder.finish(stream.layer_norm("model.decoder.layer_norm"), "proj_out", tied_to)
