from tests.conftest import _private_cache, checkpoint, folder, model, plain, world
from tests.devices.conftest import cupy, emulated

__all__ = ["_private_cache", "checkpoint", "cupy", "emulated", "folder", "model", "plain", "world"]
