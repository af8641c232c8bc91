"""Mistral: Llama with a sliding window."""

from genloop.converter.architectures.llama import Llama
from genloop.converter.config import FULL, SLIDING, Config


class Mistral(Llama):
    DEFAULTS = {
        **Llama.DEFAULTS,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.refuse("attention_bias", "mlp_bias")

    def layer_kinds(self) -> list[str]:
        # transformers heeds layer_types only at the top of a config, and not in a pipeline's text_config.
        listed = None if self.config.prefix else self.listed_kinds()
        if listed:
            return listed
        kind = FULL if self.config.get("sliding_window") is None else SLIDING
        return [kind] * self.dims.layers
