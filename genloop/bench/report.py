"""Results as Markdown tables, which read well in a terminal too."""

from typing import Any


def table(rows: list[list[str]]) -> str:
    """The first row is the header."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render(results: dict[str, Any]) -> str:
    """The text for what --json writes."""
    setup = ", ".join(f"{name}: {value}" for name, value in results["setup"].items())
    parts = [setup, _measures_table(results)]
    if limit := results.get("limit"):
        parts.append(
            f"Memory reads at {limit['bytes_per_second'] / 1e9:.1f} GB/s, so reading the weights once takes "
            f"{limit['step_ms']:.2f} ms: the limit for a decode step, less what the processor's cache keeps."
        )
        parts.append(_shares_of_limits(results["measures"], limit))
    if strategies := results.get("strategies"):
        parts.append(_strategies_table(strategies))
    for title, times in results.get("operators", {}).items():
        parts.append(_operators_table(title, times))
    return "\n\n".join(part for part in parts if part)


def _figure(value: float) -> str:
    if abs(value) < 10:
        return f"{value:.2f}"
    if abs(value) < 100:
        return f"{value:.1f}"
    return f"{value:,.0f}"


def _measures_table(results: dict[str, Any]) -> str:
    names = results["contenders"]
    rows = [["measure", *names]]
    for measure in results["measures"]:
        cells = [_cell(measure["values"], name, results["baseline"]) for name in names]
        rows.append([f"{measure['name']}, {measure['unit']}", *cells])
    return table(rows)


def _cell(values: dict[str, float], name: str, baseline: str) -> str:
    """A contender's figure and, in brackets, how many times the baseline's it is."""
    if name not in values:
        return ""
    if name == baseline or values.get(baseline, 0) <= 0:
        return _figure(values[name])
    return f"{_figure(values[name])} ({values[name] / values[baseline]:.2f}x)"


def _shares_of_limits(measures: list[dict[str, Any]], limit: dict[str, float]) -> str:
    lines = []
    for measure in measures:
        name = measure["name"]
        milliseconds = measure["values"].get("genloop")
        if not milliseconds:
            continue
        if name.startswith("decode step"):
            lines.append(f"genloop's {name}: {limit['step_ms'] / milliseconds:.0%} of the memory's bandwidth.")
        elif name.startswith("first token") and limit.get("multiplies_per_token"):
            prompt_length = int(name.split()[-1])
            rate = 1e3 * prompt_length * limit["multiplies_per_token"] / milliseconds
            peak = limit["multiplies_per_second"]
            lines.append(
                f"genloop's {name}: {rate / peak:.0%} of the peak of {peak / 1e9:.0f} G multiplications a second."
            )
    return "\n".join(lines)


def _strategies_table(strategies: list[dict[str, Any]]) -> str:
    rows = [["strategy", "speed against plain decoding", "drafted tokens kept"]]
    for strategy in strategies:
        drafted = strategy["drafted"]
        kept = f"{strategy['accepted'] / drafted:.0%} of {drafted}" if drafted else ""
        rows.append([strategy["name"], f"{strategy['speed_up']:.2f}x", kept])
    return table(rows)


def _operators_table(title: str, times: dict[str, float]) -> str:
    """Operators that take under half a percent are left out."""
    total = sum(times.values()) or 1
    rows = [[name, _figure(time), f"{time / total:.0%}"] for name, time in times.items() if time >= total / 200]
    return table([[title, "ms", "share"], *rows])
