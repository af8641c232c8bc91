"""Results as Markdown tables, which read well in a terminal too."""

from typing import Any


def table(rows: list[list[str]]) -> str:
    """The first row is the header."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ratio_legend(baseline: str) -> str:
    return (
        f"Less is better. In brackets is a figure divided by that of {baseline!r}: "
        f"above 1x, {baseline!r} is the faster or the smaller."
    )


def render(results: dict[str, Any]) -> str:
    """The text for what --json writes."""
    setup = ", ".join(f"{name}: {value}" for name, value in results["setup"].items())
    parts = [setup, _measures_table(results)]
    if len(results["contenders"]) > 1:
        parts.append(ratio_legend(results["baseline"]))
    if limit := results.get("limit"):
        parts.append(
            f"Memory reads at {limit['bytes_per_second'] / 1e9:.1f} GB/s, so reading the weights once takes "
            f"{limit['step_ms']:.2f} ms. A step can beat that only by what the processor's own cache keeps."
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


def _shares_of_limits(measures: list[dict[str, Any]], limit: dict[str, Any]) -> str:
    lines = []
    for measure in measures:
        name = measure["name"]
        seconds = measure["values"].get("genloop", 0) / 1e3
        cache = limit["cache_bytes"].get(name)
        multiplies = limit.get("multiplies", {}).get(name)
        if seconds and cache is not None:
            weights = limit["weight_bytes"]
            lines.append(
                f"genloop's {name}: {(weights + cache) / seconds / limit['bytes_per_second']:.0%} of the memory's "
                f"bandwidth, for {_figure(weights / 1e6)} MB of weights and {_figure(cache / 1e6)} MB of cache."
            )
        elif seconds and multiplies and multiplies["matmuls"]:
            peak = limit["multiplies_per_second"]
            lines.append(
                f"genloop's {name}: {sum(multiplies.values()) / seconds / peak:.0%} of the peak of {peak / 1e9:.0f} G "
                f"multiplications a second, for {_figure(multiplies['matmuls'] / 1e9)} G in the matmuls and "
                f"{_figure(multiplies['attention'] / 1e9)} G in attention."
            )
    return "\n".join(lines)


def _strategies_table(strategies: list[dict[str, Any]]) -> str:
    rows = [["strategy", "speed against plain decoding (above 1x is faster)", "drafted tokens kept"]]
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
