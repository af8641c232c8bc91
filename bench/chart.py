"""`python -m bench.chart`: draws docs/speed.svg from docs/speed.json, which `scripts/bench.py --json` wrote."""

import json
from pathlib import Path
from typing import Any

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANELS = {
    "decode step at 32": "Decode step at 32 tokens",
    "decode step at 2000": "Decode step at 2,000 tokens",
    "first token, prompt of 512": "First token after 512",
}
# Each bar is the fastest of these contenders.
BARS = {
    "genloop": ["genloop"],
    "onnxruntime-genai": ["genai"],
    "llama.cpp, Q4_0": ["llama.cpp", "llama.cpp, flash"],
    "OpenVINO, int4": ["OpenVINO"],
    "plain session.run": ["plain loop"],
}
# In pixels.
LEFT = 135  # the labels' width
PANEL = 225  # a panel's width
LONGEST = 150  # the longest bar of a panel
TOP = 38  # the titles' height
ROW = 26  # from one bar to the next


def draw(results: dict[str, Any]) -> str:
    values = {measure["name"]: measure["values"] for measure in results["measures"]}
    bars = {label: names for label, names in BARS.items() if names[0] in results["contenders"]}
    width = LEFT + len(PANELS) * PANEL
    height = TOP + len(bars) * ROW + 8
    shapes = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    shapes += [f'<text x="8" y="{TOP + row * ROW + 14}">{name}</text>' for row, name in enumerate(bars)]
    for column, (measure, title) in enumerate(PANELS.items()):
        times = [min(values[measure][name] for name in names) for names in bars.values()]
        x = LEFT + column * PANEL
        shapes.append(f'<text x="{x}" y="22" font-weight="bold">{title}</text>')
        for row, time in enumerate(times):
            y = TOP + row * ROW
            length = round(LONGEST * time / max(times))
            colour = "#1665c0" if row == 0 else "#aab2bb"
            decimals = 1 if time < 100 else 0
            shapes.append(f'<rect x="{x}" y="{y}" width="{length}" height="19" fill="{colour}"/>')
            shapes.append(f'<text x="{x + length + 6}" y="{y + 14}">{time:,.{decimals}f} ms</text>')
    frame = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(json.loads((DOCS / "speed.json").read_bytes())), "utf-8")
