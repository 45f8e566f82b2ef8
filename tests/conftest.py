"""What all tests share."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def sample_data() -> Path:
    """The folder of real files from other projects, which this repository does not hold."""
    folder = os.environ.get("RANVIER_TEST_DATA")
    if not folder:
        pytest.skip("set RANVIER_TEST_DATA to the folder of sample files from other projects")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def fashion_mnist() -> Path:
    """The folder of its four gzipped IDX files."""
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("install Debian's dataset-fashion-mnist")
    return folder


@pytest.fixture(scope="session")
def positions(tmp_path_factory) -> Path:
    """A bulletformat file with the first 2,000 of the demo's positions."""
    path = tmp_path_factory.mktemp("positions") / "positions.bf"
    path.write_bytes((Path(__file__).parents[1] / "demo/positions.bf").read_bytes()[: 2000 * 32])
    return path
