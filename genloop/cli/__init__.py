"""The `genloop` command."""
