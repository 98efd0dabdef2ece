import pathlib

import psutil
import pytest

from tests.support import python


@pytest.mark.parametrize("call", ["from_dataset", "MapRows"])
def test_a_fork_has_processes_of_its_own_and_all_end_at_exit(call):
    out, err = python(pathlib.Path(__file__).with_name("forking.py"), call)
    child, workers = (line.split()[1:] for line in out.splitlines())
    assert child == ["0"] and len(workers) == 1 and not psutil.pid_exists(int(workers[0]))
    assert err.count("Traceback") == 1 and "Iterate over the feed in the main process" in err
