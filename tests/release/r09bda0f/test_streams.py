"""Every source, order and step gives what release 09bda0f gave. If one fails, mend the code."""

import pytest

from tests.release import observe
from tests.release.r09bda0f.recording import CASES
from tests.release.recordings import recorded

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RECORDED = recorded("09bda0f", "cases")


def test_every_recorded_case_is_still_run():
    assert CASES.keys() == RECORDED.keys()


@pytest.mark.parametrize("name", CASES)
def test_rows_records_streams_and_states_are_as_released(files, name):
    found = CASES[name](files, RECORDED[name])
    observe.assert_as_recorded({key: found.get(key) for key in RECORDED[name]}, RECORDED[name])
