import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # the tests run side by side

import pytest
from command_line import run


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Compiled models go to a folder of this run's, which its processes share."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ.setdefault("TUNECLI_CACHE", str(shared / "cache"))


@pytest.fixture
def tunecli(tmp_path):
    """Runs the real command in a fresh folder."""
    return lambda *args, **options: run(tmp_path, *args, **options)
