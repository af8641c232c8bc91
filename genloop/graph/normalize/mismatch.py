"""How a pass gives up."""


class Mismatch(Exception):
    """A graph is not what a pass needs. The message says why, as a clause about the model."""
