"""SmolLM3: Llama, with some layers that have no rope."""

from genloop.converter.architectures.llama import Llama
from genloop.converter.config import FULL, SLIDING
from genloop.converter.rope import Rope


class SmolLM3(Llama):
    DEFAULTS = {
        **Llama.DEFAULTS,
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    }

    def layer_kinds(self) -> list[str]:
        """Unless they are listed, the layers with a window are those without a rope."""
        config = self.config
        rotating = self._rotating_layers()
        listed = self.listed_kinds()
        if config.get("use_sliding_window") and config.get("sliding_window") is not None:
            return listed or [FULL if rotates else SLIDING for rotates in rotating]
        if SLIDING in (listed or ()):
            raise config.damaged("layer_types has sliding layers, without use_sliding_window and a sliding_window")
        return [FULL] * self.dims.layers

    def layer_rope(self, index: int) -> Rope | None:
        return super().layer_rope(index) if self._rotating_layers()[index] else None

    def _rotating_layers(self) -> list[bool]:
        """Despite its name, no_rope_layers has a 1 for each layer that does have a rope."""
        count = self.dims.layers
        flags = self.config.get("no_rope_layers")
        if flags is None:
            interval = self.config.size("no_rope_layer_interval")
            return [(index + 1) % interval != 0 for index in range(count)]
        if not isinstance(flags, list) or len(flags) < count or any(flag not in (0, 1) for flag in flags):
            raise self.config.damaged(f"no_rope_layers must have a 0 or a 1 for each of the {count} layers")
        return [bool(flag) for flag in flags[:count]]
