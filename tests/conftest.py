import gc
import os
from pathlib import Path

import hypothesis
import pytest

from tests import builders

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "NO_GCE_CHECK": "true"}
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The suite runs on logical CPUs everywhere.
# The models are tiny, so these pools' threads would only spin.
for pool in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(pool, "1")


hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """Three frameworks' imports are millions of objects, which no collection need go through."""
    gc.freeze()
    gc.enable()


def pytest_make_parametrize_id(val, argname):
    """Every worker must collect the same names, and gzip or zip bytes hold the time."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TOWERFEED_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def short_calls(monkeypatch):
    """A few steps then make several calls, and a tiny source is not read many epochs ahead."""
    monkeypatch.setattr("towerfeed.inputs.runtime.producer._CALL_STEPS", 3)


@pytest.fixture(scope="session")
def shared():
    """Real files that other people wrote. They are not part of the project."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is not there")
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """One folder with small raw files of all four data sets, and the arrays in them."""
    return builders.all_datasets(tmp_path_factory.mktemp("data"))
