"""These tests are slow, so pytest collects them only if this folder is named (`norecursedirs` in pyproject.toml)."""

from tests.devices.conftest import cupy, emulated

__all__ = ["cupy", "emulated"]
