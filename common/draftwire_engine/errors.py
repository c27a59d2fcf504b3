"""The errors that stop a service from starting. Importing this module does not import torch."""


class StartupError(Exception):
    """A service cannot start. The message says why, and needs no traceback."""


class UnsupportedFeatureError(Exception):
    """A deliberate refusal: the model's code asks for something that the engine does not implement.

    The message continues the sentence "This model is not supported: ...".
    """


class MismatchError(Exception):
    """A start-up check has failed, on every tensor-parallel rank alike.

    The ranks are still in step after it, so they can fall back to a slower path together.
    """
