"""TensorFlow's views, Keras and stored checkpoints give what release 4badb16 gave."""

import pytest

from tests import tensors  # noqa: F401
from tests.release import observe
from tests.release.files import recorded
from tests.release.views import VIEWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDED = recorded("views")


@pytest.mark.parametrize("name", RECORDED)
def test_views_and_checkpoints_are_as_released(files, name):
    observe.assert_as_recorded(VIEWS[name](files), RECORDED[name])
