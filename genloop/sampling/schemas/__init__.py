"""JSON schemas: reading one, turning it into a grammar, and checking a finished value against it."""
