"""What the machine allows: a decode step must read every weight once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from genloop.bench.workloads import timed

_BYTES = 512 << 20  # far more than any cache


def read_bandwidth(threads: int) -> float:
    """Bytes a second that this many threads read from memory, at best."""
    pairs = [
        np.array_split(part, 2) for part in np.split(np.ones(_BYTES // 8 // threads * 2 * threads, np.float32), threads)
    ]
    with ThreadPoolExecutor(threads) as pool:
        # A dot product reads two places at once, which is faster than reading one.
        return _BYTES / min(timed(lambda: list(pool.map(lambda pair: np.dot(*pair), pairs))) for _ in range(7))
