"""The errors that stop a service from starting. Importing this module does not import torch."""


class StartupError(Exception):
    """A service cannot start. The message says why, and needs no traceback."""
