"""Every source and option gives what release 4badb16 gave. If one fails, mend the code."""

import numpy as np
import pytest

from tests import tensors  # noqa: F401 (from_tfds imports TensorFlow)
from tests.release import observe
from tests.release.cases import CASES
from tests.release.files import recorded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDED = recorded("cases")


def test_every_recorded_case_is_still_run():
    assert CASES.keys() == RECORDED.keys()


@pytest.mark.parametrize("name", CASES)
def test_rows_records_streams_and_states_are_as_released(files, name):
    observe.assert_as_recorded(CASES[name](files, RECORDED[name]), RECORDED[name])


def test_the_comparison_allows_rounding_but_not_one_level_of_one_pixel():
    images = np.linspace(0, 1, 24 * 144, dtype=np.float32).reshape(24, 6, 8, 3)
    before = observe.column("image", [images])
    observe.assert_as_recorded(observe.column("image", [images + np.float32(2e-5)]), before)
    images[5, 4, 3, 2] += 1 / 255
    with pytest.raises(AssertionError, match="and was"):
        observe.assert_as_recorded(observe.column("image", [images]), before)
