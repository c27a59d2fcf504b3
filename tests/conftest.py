import os

os.environ.setdefault("GOMP_SPINCOUNT", "30000")  # before torch is imported
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from hypothesis import HealthCheck, settings

from tests.support.devices import build_stand_in
from tests.support.oracle import Oracle
from tests.support.services import serve
from tests.support.tiny import Zoo

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def stand_in_library(tmp_path_factory):
    return build_stand_in(tmp_path_factory.mktemp("hip") / "libaccept_host.so")


@pytest.fixture(scope="session")
def target(zoo):
    return zoo.model()


@pytest.fixture(scope="session")
def good_draft(zoo):
    return zoo.model(noise=0.1)


@pytest.fixture(scope="session")
def oracle(target):
    return Oracle(target)


@pytest.fixture(scope="session")
async def pair(target, good_draft):
    async with serve(target, good_draft) as services:
        yield services
