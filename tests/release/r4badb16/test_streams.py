"""Every source and option gives what release 4badb16 gave. If one fails, mend the code."""

import itertools

import numpy as np
import pytest

from tests import tensors  # noqa: F401 (from_tfds imports TensorFlow)
from tests.release import observe
from tests.release.r4badb16 import feeds
from tests.release.r4badb16.recording import CASES
from tests.release.recordings import recorded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDED = recorded("4badb16", "cases")


def test_every_recorded_case_is_still_run():
    assert CASES.keys() == RECORDED.keys()


@pytest.mark.parametrize("name", CASES)
def test_rows_records_streams_and_states_are_as_released(files, name):
    found = CASES[name](files, RECORDED[name])
    # A source may gain an attribute, as a split has gained `classes`.
    observe.assert_as_recorded({key: found.get(key) for key in RECORDED[name]}, RECORDED[name])


@pytest.mark.parametrize("name", feeds.CORRECTED)
def test_a_filtered_mixtures_old_state_warns_and_goes_on_with_the_right_ratios(files, name):
    feed, state = feeds.CORRECTED[name](files), recorded("4badb16", "corrected")[name]
    with pytest.warns(UserWarning, match="mixture lost its ratios"):
        resumed = feed.restore(state)
    assert observe.steps(resumed, 5) == observe.steps(feed, 5, start_step=3)
    parts = [step["part"] for step in itertools.islice(resumed.numpy(), 5)]
    assert np.bincount(np.concatenate(parts)).tolist() == [72, 8]


def test_the_comparison_allows_rounding_but_not_one_level_of_one_pixel():
    images = np.linspace(0, 1, 24 * 144, dtype=np.float32).reshape(24, 6, 8, 3)
    before = observe.column("image", [images])
    observe.assert_as_recorded(observe.column("image", [images + np.float32(2e-5)]), before)
    images[5, 4, 3, 2] += 1 / 255
    with pytest.raises(AssertionError, match="and was"):
        observe.assert_as_recorded(observe.column("image", [images]), before)
