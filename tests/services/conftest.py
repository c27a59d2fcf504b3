import pytest

from tests.support.cluster import Cluster


@pytest.fixture
async def cluster(target):
    async with Cluster(target) as running:
        yield running
