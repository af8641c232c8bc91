import numpy as np

from genloop.executor.conditioning import UNCONDITIONED
from genloop.kv import cache
from genloop.kv.cache import Format, Slot
from genloop.kv.rows import RowCache
from genloop.runtime.device import Device


def test_a_closed_prefix_is_not_copied_once_making_room_has_discarded_it(monkeypatch):
    """An interrupted move between tiers leaves a slot that is never released, as `lost` is here."""
    monkeypatch.setattr(cache, "_RESERVE_BYTES", 0)
    monkeypatch.setattr(cache, "_RESERVE_TOKENS", 64)
    rows = RowCache(Device(), [Format(1, 1024, np.dtype(np.float32))], 256, lambda: False)
    keys = UNCONDITIONED.prefix_keys(np.arange(32))
    closed, lost, taker = Slot(), Slot(), Slot()
    rows.reserve([closed, lost, taker], 32)
    rows.buffers[0][closed.row, :, :32] = 1
    closed.cached = 32
    rows.release(closed, keys)
    del lost
    rows.fill_from_freed(taker, keys, rows)
    assert (rows.buffers[0][taker.row, :, : taker.cached] == 1).all()
