import pytest

from ranvier.backends.cpu import executor


@pytest.fixture(scope="module")
def waking_every_thread():
    """Bursts as small as these tests' would otherwise run on one thread."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "WORTH_WAKING", 0)
        yield
