import os
import shutil

import pytest


def require(condition, reason):
    """A user may lack an outside program. CI may not."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_program(name):
    path = shutil.which(name)
    require(path, f"{name} is not installed")
    return path
