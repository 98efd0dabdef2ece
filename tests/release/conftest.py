import pytest

from tests.release.files import Files
from towerfeed.inputs.catalog import registry


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("release"))


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_datasets", dict(registry._datasets))
