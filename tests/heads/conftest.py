import pytest

from tests.heads import agreeing
from tests.heads.checkpoints import FITTING


@pytest.fixture(autouse=True)
def no_failure_of_the_head(caplog):
    """The output is right without a head, so its failure would otherwise go unseen."""
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [
        text for text in messages if text.startswith(("The draft head failed", "FAST PATH"))
    ]


@pytest.fixture(scope="session")
def agreeing_pair(zoo, tmp_path_factory):
    """The folders of a target, and of a head that is always right about it."""
    return agreeing.build(zoo, tmp_path_factory.mktemp("agreeing"))


@pytest.fixture(scope="session")
def fitting_target(zoo):
    """A random target that the random heads in fixtures/ fit."""
    return zoo.model(**FITTING)
