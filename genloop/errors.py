"""Everything that genloop raises. A message names the cause, the value at fault and the remedy."""


class GenloopError(Exception):
    """The base of all genloop errors."""


class ModelError(GenloopError):
    """A model's files or graphs are missing, damaged or unsupported."""


class InputError(GenloopError, ValueError):
    """An argument is wrong. The call changed nothing."""


class UnknownOptionError(InputError, TypeError):
    """A keyword argument does not exist."""


class ContextLengthError(InputError):
    """The content does not fit in the model's context."""


class DeviceError(GenloopError):
    """A device cannot be used, or has run out of memory."""


class NumericsError(GenloopError):
    """Logits hold NaN, or no token is left to choose."""


def model_is_closed() -> InputError:
    return InputError("This model is closed. Load it again, and continue a sequence with model.sequence(seq.tokens).")
