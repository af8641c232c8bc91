"""Tells from a weight's name which projections of which layer it holds, in any exporter's spelling."""

import re

_LAYER = re.compile(r"(?:layers|h)[._/](\d+)[._/]")
_SPELLINGS = {
    r"qkv_proj|c_attn": "q k v",
    r"gate_up_proj|shared_mlp[./]input_linear": "gate up",
    r"q_proj": "q",
    r"k_proj": "k",
    r"v_proj": "v",
    r"o_proj|out_proj|attn[./]c_proj": "o",
    r"gate_proj": "gate",
    r"up_proj|c_fc|fc1": "up",
    r"down_proj|shared_mlp[./]output_linear|mlp[./]c_proj|fc2": "down",
}
_PROJECTION = re.compile("|".join(f"(?<![a-z])({pattern})" for pattern in _SPELLINGS))
_NOT_THE_DECODER = re.compile(r"encoder|vision|cross_attn|connector")


def projections(name: str, columns: int, key_width: int) -> list[tuple[str, int]]:
    """Such as `[("3.gate", 64), ("3.up", 64)]`: each projection in the weight, with its share of the columns."""
    layer = _LAYER.search(name)
    if layer is None or _NOT_THE_DECODER.search(name):
        return []
    spellings = list(_SPELLINGS.values())
    found = [spellings[(match.lastindex or 0) - 1] for match in _PROJECTION.finditer(name, layer.end())]
    parts = " ".join(found).split()
    widths = [columns // max(len(parts), 1)] * 2  # one projection, or a gate and its up projection
    if len(parts) == 3:  # q, k and v
        widths = [columns - 2 * key_width, key_width, key_width]
    return [(f"{layer[1]}.{part}", width) for part, width in zip(parts, widths, strict=False)]
