import pytest

from tests.compare import samples


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Shared, so no test may change it."""
    return samples.build(tmp_path_factory.mktemp("pair"))
