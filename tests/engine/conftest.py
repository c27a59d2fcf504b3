import pytest

from draftwire_engine.cpu import library
from tests.support.programs import require


@pytest.fixture(params=library.VARIANTS)
def kernels(request, monkeypatch):
    """Each build that this processor runs. Models loaded in the test use it too."""
    require(library.load_kernels(), "the CPU kernels were not built")
    if request.param not in library.host_variants():
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv(library.OVERRIDE, request.param)
    return library.load_kernels()
