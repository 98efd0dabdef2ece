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
    **{f"arguments of {name}": cases.restored(make) for name, make in feeds.DESCRIBED.items()},
    **{
        f"large, {name}": cases.restored(cases.feed_of(make, shuffle_bytes=1))
        for name, make in sources.LARGE.items()
    },
}


def record(folder, scratch):
    """Stores the inputs in `folder`. Gives them, and what is recorded besides `CASES`."""
    from tests.release.r09bda0f import inputs, views

    inputs.write(made := scratch / "made", scratch)
    for name, (make, options) in (sources.STORED | sources.REENCODED).items():
        towerfeed.write_records(make(made), made / "records", name=name, **options)
    towerfeed.write_records(sources.parquet(made), made / "one_table")
    views.save_checkpoints(made / "checkpoints")
    for name in sources.INDEXED:  # In `scratch`, so that only PYTHONPATH supplies towerfeed.
        command = [sys.executable, "-m", "towerfeed", "index", made / name]
        subprocess.run(command, cwd=scratch, check=True)
    files.pack(made, folder)
    unpacked = files.unpack(folder, scratch)
    return unpacked, {"views": {name: view(unpacked) for name, view in views.VIEWS.items()}}
