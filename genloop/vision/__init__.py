"""Images: reading them, cutting them into tiles, and encoding them as features."""
