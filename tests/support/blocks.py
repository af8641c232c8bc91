"""Makes an outdated block table show at once. Otherwise it shows only when one of its blocks is used again."""

from collections import Counter

from genloop.kv.blocks import BlockCache
from genloop.manifest import TABLES
from genloop.model import parts_of


def _settled_cache(model):
    """Its cache of blocks, unless it has none, or an interrupt has left the counts to be made again."""
    cache = parts_of(model).context.cache
    return cache if isinstance(cache, BlockCache) and cache._opened_pool and not cache._is_changing else None


def spoil_spare_blocks(model):
    """Fills the blocks that no table holds with bytes that are NaN as floats."""
    if cache := _settled_cache(model):
        for buffer in cache.buffers:
            for block in cache._pool._spare:
                buffer[block].fill(0xFF)


def assert_tables_agree(model):
    """The pool's counts and the bound steps are both derived from the tables."""
    cache = _settled_cache(model)
    if cache is None:
        return
    for counts, tables in ((cache._pool._open, cache._tables.values()), (cache._pool._freed, cache._freed)):
        assert counts == Counter(block for table in tables for block in table.blocks)
    for slot in cache.slots:
        if slot.bound_step:
            bound = slot.bound_step._binding.attached[TABLES][0].tolist()
            assert bound == cache._table(slot).blocks[: len(bound)]
            assert not cache._pool.is_shared(bound[-1])
