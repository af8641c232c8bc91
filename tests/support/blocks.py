"""Makes a read through an outdated block table show at once. Otherwise it shows only when the block is used again."""

from genloop.kv.blocks import BlockCache
from genloop.model import parts_of


def spoil_spare_blocks(model):
    """Fills the blocks that no table holds with bytes that are NaN as floats."""
    cache = parts_of(model).context.cache
    if isinstance(cache, BlockCache) and cache._opened_pool and not cache._is_changing:
        for buffer in cache.buffers:
            for block in cache._pool._spare:
                buffer[block].fill(0xFF)
