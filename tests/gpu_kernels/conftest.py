import pytest

from gpu.conftest import engines  # noqa: F401
from gpu.emulator import emulated_gpu
from heads.conftest import head_bundle, sources  # noqa: F401
from models.conftest import family_pair  # noqa: F401


@pytest.fixture
def driver():
    with emulated_gpu() as driver:
        yield driver
        assert not driver.leaks()
