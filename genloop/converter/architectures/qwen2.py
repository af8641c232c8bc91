"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and perhaps a window in the later layers."""

from genloop.converter.architectures.llama import Llama
from genloop.converter.config import FULL, SLIDING, Config


class Qwen2(Llama):
    DEFAULTS = {
        **Llama.DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("mlp_bias")
        self.qkv_bias = True
        self.output_bias = False

    def layer_kinds(self) -> list[str]:
        config = self.config
        listed = self.listed_kinds()
        if not config.get("use_sliding_window") or config.get("sliding_window") is None:
            if SLIDING in (listed or ()):
                raise config.damaged("layer_types has sliding layers, without use_sliding_window and a sliding_window")
            return [FULL] * self.dims.layers
        full_layers = 0 if config.get("max_window_layers") == 0 else config.size("max_window_layers")
        return listed or [FULL if index < full_layers else SLIDING for index in range(self.dims.layers)]
