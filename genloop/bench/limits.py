"""What the machine allows: a decode step must read every weight once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from genloop.bench.workloads import timed

_BYTES = 512 << 20  # far more than any cache


def read_bandwidth(threads: int) -> float:
    """Bytes a second that this many threads read from memory, at best."""
    parts = np.array_split(np.ones(_BYTES // 4, np.float32), threads)
    with ThreadPoolExecutor(threads) as pool:
        return _BYTES / min(timed(lambda: list(pool.map(np.max, parts))) for _ in range(7))
