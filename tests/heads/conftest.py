import pytest

from tests.heads import agreeing
from tests.support.tiny import TOKENS


@pytest.fixture(scope="session")
def agreeing_pair(zoo, tmp_path_factory):
    """The folders of a target, and of a head that is always right about it."""
    return agreeing.build(zoo, tmp_path_factory.mktemp("agreeing"))


@pytest.fixture(scope="session")
def fitting_target(zoo):
    """A random target that the random heads in fixtures/ fit."""
    return zoo.model(vocab_size=64, hidden_size=32, num_hidden_layers=8, tokens=TOKENS[:64])
