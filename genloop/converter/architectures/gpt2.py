"""GPT-2: learned positions, layer norms, and matrices that are stored transposed."""

import onnx_ir as ir

from genloop.converter.architectures.base import TextModel
from genloop.converter.config import Config
from genloop.converter.decoder import DecoderBuilder, Dimensions
from genloop.converter.layers import Layers, ResidualStream, activation


class GPT2(TextModel):
    DEFAULTS = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    }
    ALIASES = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    GENAI_TYPE = "decoder"  # to onnxruntime-genai, "gpt2" is an older kind of graph
    BODY = "transformer"
    EMBEDDING = "transformer.wte"
    renames = {r"(?=(wte|wpe|h|ln_f)\.)": "transformer."}
    unused = r"\.attn\.(masked_)?bias$"  # the causal mask

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config = self.config
        config.refuse("add_cross_attention")
        heads = config.size("n_head")
        hidden = config.size("n_embd")
        self.dims = Dimensions(
            vocab=config.size("vocab_size"),
            hidden=hidden,
            layers=config.size("n_layer"),
            heads=heads,
            kv_heads=heads,
            head_dim=config.quotient("n_embd", "n_head"),
            context=config.size("n_positions"),
        ).checked(config)
        self._inner = config.size("n_inner", 4 * hidden)
        self._epsilon = config.number("layer_norm_epsilon")
        self._activation = activation(config, "activation_function")

    def body(self, layers: Layers, decoder: DecoderBuilder, x: ir.Value) -> ir.Value:
        def linear(name: str, x: ir.Value, rows: int, columns: int) -> ir.Value:
            weight = layers.read(f"{name}.weight", columns, rows)
            bias = layers.read(f"{name}.bias", rows)
            return layers.affine(name, x, weight.T, bias)

        hidden = self.dims.hidden
        stream = ResidualStream(layers, decoder.add_positions("transformer.wpe", x), hidden, self._epsilon)
        for index in layers.each(self.dims.layers):
            layer = f"transformer.h.{index}"
            qkv = linear(f"{layer}.attn.c_attn", stream.layer_norm(f"{layer}.ln_1"), 3 * hidden, hidden)
            x = decoder.attention(index, [qkv], self._scale(index))
            stream.add(linear(f"{layer}.attn.c_proj", x, hidden, hidden))
            x = linear(f"{layer}.mlp.c_fc", stream.layer_norm(f"{layer}.ln_2"), self._inner, hidden)
            stream.add(linear(f"{layer}.mlp.c_proj", layers.activate(self._activation, x), hidden, self._inner))
        return stream.layer_norm("transformer.ln_f")

    def _scale(self, index: int) -> float:
        scale: float = self.dims.head_dim**-0.5 if self.config.get("scale_attn_weights") else 1.0
        return scale / (index + 1) if self.config.get("scale_attn_by_inverse_layer_idx") else scale
