"""The frameworks' views and stored checkpoints give what release 09bda0f gave."""

import pytest

from tests import tensors  # noqa: F401
from tests.release import observe
from tests.release.r09bda0f.views import VIEWS
from tests.release.recordings import recorded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDED = recorded("09bda0f", "views")


@pytest.mark.parametrize("name", RECORDED)
def test_views_and_checkpoints_are_as_released(files, name):
    observe.assert_as_recorded(VIEWS[name](files), RECORDED[name])
