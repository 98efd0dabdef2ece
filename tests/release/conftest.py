import pytest

from towerfeed.inputs.catalog import registry


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_datasets", dict(registry._datasets))
