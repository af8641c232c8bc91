"""`python -m bench.chart`: draws docs/speed.svg from the results that `scripts/bench.py --json` wrote beside it."""

import json
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
# For each model, a row of panels: their measures and titles.
PANELS = {
    "1.7B": {
        "decode step at 32": "Decode step at 32 tokens",
        "first token, prompt of 256": "First token after 256",
        "process start to first token": "From start to first token",
    },
    "135M": {
        "decode step at 32": "Decode step at 32 tokens",
        "first token, prompt of 512": "First token after 512",
        "decode step at 2000": "Decode step at 2,000 tokens",
    },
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


def row_of_panels(model: str) -> list[str]:
    results = json.loads((DOCS / f"speed-{model}.json").read_bytes())
    values = {measure["name"]: measure["values"] for measure in results["measures"]}
    shapes = [f'<text x="8" y="22" font-weight="bold">SmolLM2-{model}</text>']
    shapes += [f'<text x="8" y="{TOP + row * ROW + 14}">{name}</text>' for row, name in enumerate(BARS)]
    for column, (measure, title) in enumerate(PANELS[model].items()):
        times = [min(values[measure][name] for name in names) for names in BARS.values()]
        x = LEFT + column * PANEL
        shapes.append(f'<text x="{x}" y="22" font-weight="bold">{title}</text>')
        for row, time in enumerate(times):
            y = TOP + row * ROW
            length = round(LONGEST * time / max(times))
            colour = "#1665c0" if row == 0 else "#aab2bb"
            decimals = 1 if time < 100 else 0
            shapes.append(f'<rect x="{x}" y="{y}" width="{length}" height="19" fill="{colour}"/>')
            shapes.append(f'<text x="{x + length + 6}" y="{y + 14}">{time:,.{decimals}f} ms</text>')
    return shapes


def draw() -> str:
    width = LEFT + max(map(len, PANELS.values())) * PANEL
    row_height = TOP + len(BARS) * ROW + 8
    height = len(PANELS) * row_height
    shapes = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    for index, model in enumerate(PANELS):
        shapes += [f'<g transform="translate(0 {index * row_height})">', *row_of_panels(model), "</g>"]
    frame = f'width="{width}" height="{height}" font-family="sans-serif" font-size="13" fill="#222"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(), "utf-8")
