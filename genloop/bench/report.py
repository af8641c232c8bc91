"""Results as Markdown tables, which read well in a terminal too."""

from typing import Any


def table(rows: list[list[str]]) -> str:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(value: float) -> str:
    return f"{value:,.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f}"


def _shares_of_limits(results: dict[str, Any], limit: dict[str, float]) -> str:
    lines = []
    for measure in results["measures"]:
        name, milliseconds = measure["name"], measure["values"].get("genloop")
        if milliseconds and name.startswith("decode step"):
            lines.append(f"genloop's {name}: {limit['step_ms'] / milliseconds:.0%} of the memory's bandwidth.")
        elif milliseconds and name.startswith("first token") and limit.get("multiplies_per_token"):
            rate, peak = (
                1e3 * int(name.split()[-1]) * limit["multiplies_per_token"] / milliseconds,
                limit["multiplies_per_second"],
            )
            lines.append(
                f"genloop's {name}: {rate / peak:.0%} of the peak of {peak / 1e9:.0f} G multiplications a second."
            )
    return "\n".join(lines)


def render(results: dict[str, Any]) -> str:
    """In brackets, each figure as a multiple of the baseline's."""
    names, baseline = results["contenders"], results["baseline"]
    rows = [["measure", *names]]
    for measure in results["measures"]:
        values, cells = measure["values"], []
        for name in names:
            compared = name != baseline and name in values and values.get(baseline, 0) > 0
            ratio = f" ({values[name] / values[baseline]:.2f}x)" if compared else ""
            cells.append(_figure(values[name]) + ratio if name in values else "")
        rows.append([f"{measure['name']}, {measure['unit']}", *cells])
    parts = [", ".join(f"{name}: {value}" for name, value in results["setup"].items()), table(rows)]
    if limit := results.get("limit"):
        parts.append(
            f"Memory reads at {limit['bytes_per_second'] / 1e9:.1f} GB/s, so reading the weights once takes "
            f"{limit['step_ms']:.2f} ms: the limit for a decode step, less what the processor's cache keeps."
        )
        parts.append(_shares_of_limits(results, limit))
    if strategies := results.get("strategies"):
        kept = [
            f"{row['accepted'] / row['drafted']:.0%} of {row['drafted']}" if row["drafted"] else ""
            for row in strategies
        ]
        lines = [[row["name"], f"{row['speed_up']:.2f}x", share] for row, share in zip(strategies, kept, strict=True)]
        parts.append(table([["strategy", "speed against plain decoding", "drafted tokens kept"], *lines]))
    for title, times in results.get("operators", {}).items():
        total = sum(times.values()) or 1
        shares = [[name, _figure(time), f"{time / total:.0%}"] for name, time in times.items() if time >= total / 200]
        parts.append(table([[title, "ms", "share"], *shares]))
    return "\n\n".join(filter(None, parts))
