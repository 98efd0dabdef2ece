"""What is recorded of release 09bda0f."""

import subprocess
import sys

import towerfeed
from tests.release import cases
from tests.release.r09bda0f import feeds, files, sources

CASES = {
    **{name: cases.small(make) for name, make in sources.SMALL.items()},
    **{f"windows, {name}": cases.in_lanes(make) for name, make in sources.WINDOWED.items()},
    **{f"writing {name}": cases.stored(*how) for name, how in sources.STORED.items()},
    **{name: cases.streamed(make) for name, make in feeds.OPTIONS.items()},
    **{f"photos, {name}": cases.drawn(make) for name, make in feeds.PHOTOS.items()},
}


def record(folder, scratch):
    """Stores the inputs in `folder`. Gives them, and what is recorded besides `CASES`."""
    from tests.release.r09bda0f import inputs

    inputs.write(made := scratch / "made", scratch)
    for name, (make, options) in (sources.STORED | sources.REENCODED).items():
        towerfeed.write_records(make(made), made / "records", name=name, **options)
    for name in sources.INDEXED:  # In `scratch`, so that only PYTHONPATH supplies towerfeed.
        command = [sys.executable, "-m", "towerfeed", "index", made / name]
        subprocess.run(command, cwd=scratch, check=True)
    files.pack(made, folder)
    return files.unpack(folder, scratch), {}
