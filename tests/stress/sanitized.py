"""A pytest plugin that makes genloop use the kernel libraries in the folder SANITIZED_KERNELS."""

import os
from pathlib import Path

from genloop.runtime import library

library._BUILT = Path(os.environ["SANITIZED_KERNELS"])


def pytest_terminal_summary(terminalreporter):
    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/genloop_" in line}
    terminalreporter.write_line(f"kernels in use: {sorted(mapped)}")
