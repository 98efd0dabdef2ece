import pytest

from tests.release.r4badb16.files import Files


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("release"))
