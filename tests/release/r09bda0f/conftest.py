import pytest

from tests.release.r09bda0f.files import unpack
from tests.release.recordings import folder_of


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return unpack(folder_of("09bda0f"), tmp_path_factory.mktemp("release"))
