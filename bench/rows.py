"""Whether `genloop batch` keeps its memory and its time for each row as a file grows: `python -m bench.rows`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import genloop
from tests.support.tiny import write_checkpoint


def measure(model: Path, count: int) -> str:
    source = model.parent / f"{count}.txt"
    target = model.parent / f"{count}.jsonl"
    source.write_text("".join(f"This is row {index:06}\n" for index in range(count)))
    command = [sys.executable, "-m", "genloop", "batch", model, source, target, "--max-tokens=8", "--threads=1"]
    peak = 0
    first_row = None  # the clock's reading when the first result was written
    with psutil.Popen(command, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            if first_row is None and target.exists() and target.stat().st_size:
                first_row = time.perf_counter()
            time.sleep(0.005)
    if process.returncode or first_row is None:
        sys.exit("genloop batch failed.")
    return f"{count} rows: peak {peak / 2**20:.1f} MiB, {1e3 * (time.perf_counter() - first_row) / count:.2f} ms a row"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tiny = genloop.convert(write_checkpoint(Path(folder) / "checkpoint"), Path(folder) / "model")
        genloop.load(tiny)  # so that no run pays for rewriting it
        for rows in (1000, 10_000):
            print(measure(tiny, rows))


if __name__ == "__main__":
    main()
