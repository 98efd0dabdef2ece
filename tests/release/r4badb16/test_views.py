"""TensorFlow's views, Keras and stored checkpoints give what release 4badb16 gave."""

import pytest

from tests import tensors  # noqa: F401
from tests.release import observe
from tests.release.r4badb16.views import VIEWS
from tests.release.recordings import recorded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDED = recorded("4badb16", "views")
_AVERAGED = "checkpoint of fit, with seeds and EMA"


@pytest.mark.parametrize("name", [name for name in RECORDED if name != _AVERAGED])
def test_views_and_checkpoints_are_as_released(files, name):
    observe.assert_as_recorded(VIEWS[name](files), RECORDED[name])


def test_a_finished_run_with_ema_restores_its_variables_and_ends_on_their_averages(files):
    """The release left the raw weights in place here, unlike the unbroken run that it resumed."""
    optimizer = RECORDED[_AVERAGED]["variables"][2:]  # step, rate, two averages, moments
    corrected = RECORDED[_AVERAGED] | {"variables": optimizer[2:4] + optimizer}
    observe.assert_as_recorded(VIEWS[_AVERAGED](files), corrected)
