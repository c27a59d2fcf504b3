import logging
import os
from pathlib import Path

os.environ.setdefault("GOMP_SPINCOUNT", "30000")  # before torch is imported
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
if (
    "PYTEST_XDIST_WORKER" in os.environ
):  # teams of threads that share cores mostly wait for each other
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# So that child processes, too, run from a checkout that is not installed.
PACKAGES = ("cli", "common", "draft_service", "hip_ext", "verifier_service")
FOLDERS = [str(Path(__file__).parents[1] / name) for name in PACKAGES]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*FOLDERS, os.environ.get("PYTHONPATH")]))

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

from hypothesis import HealthCheck, settings

from tests.support.cluster import Cluster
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


@pytest.fixture(autouse=True)
def no_unexpected_drafting_failure(request, caplog):
    """The output is right without a drafter, so its failure would otherwise go unseen."""
    yield
    if not request.node.get_closest_marker("drafting_fails"):
        logged = [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
        assert not [message for message in logged if message.startswith("Drafting failed")]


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


@pytest.fixture
async def cluster(target):
    async with Cluster(target) as running:
        yield running
