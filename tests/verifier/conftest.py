import pytest

from tests.support.bench import Bench


@pytest.fixture(scope="package")
def bench(target):
    return Bench(target)
