"""The threads of one call, when they have too few processors."""

import os
import sys

import numpy as np
import pytest

from genloop.runtime.library import choose_library
from tests.support.native import Weights, new_graph, open_session, random


@pytest.fixture
def one_processor():
    """Threads that start meanwhile inherit it."""
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(mask)})
    yield
    os.sched_setaffinity(0, mask)


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity as Linux does")
@pytest.mark.parametrize("rows", [1, 8, 40])
def test_workers_that_lose_their_processor_change_no_bit(rows, one_processor, tmp_path_factory):
    """The runs outlast many time slices. So workers stop in the middle of tasks, sleep, and fall phases behind."""

    def chain(threads):
        graph, x = new_graph("x")
        for seed in range(12):
            x = Weights(256, 256, seed=seed).node(graph, x)
        return open_session(graph, [x], tmp_path_factory.mktemp("m"), choose_library("native"), threads)[0]

    feed = {"x": random(1, rows, 256)}
    want = chain(1).run(None, feed)[0]
    crowded = chain(9)
    for _ in range(400 // rows):
        np.testing.assert_array_equal(crowded.run(None, feed)[0], want)
