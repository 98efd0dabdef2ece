"""What is recorded of release 4badb16."""

from PIL import Image

import towerfeed
from tests.release import cases
from tests.release.r4badb16 import feeds, sources
from tests.release.r4badb16.files import Files
from tests.release.recordings import noise

CASES = {
    **{name: cases.small(make) for name, make in sources.SMALL.items()},
    **{name: cases.in_windows(make) for name, make in sources.BLOCKS.items()},
    **{name: cases.huge(make) for name, make in sources.HUGE.items()},
    **{f"writing {name}": cases.stored(*how) for name, how in sources.STORED.items()},
    **{name: cases.streamed(make) for name, make in (feeds.OPTIONS | feeds.LOADED).items()},
}


def record(folder, scratch):
    """Stores the inputs in `folder`. Gives them, and what is recorded besides `CASES`."""
    from tests.release.r4badb16 import views

    files = Files(scratch, folder)
    Image.fromarray(noise("photo", 5, 7, 3)).resize((56, 40)).save(folder / "photo.jpg")
    for name, (make, options) in sources.STORED.items():
        towerfeed.write_records(make(files), folder / "records", name=name, **options)
    views.save_checkpoints(folder / "checkpoints")
    return files, {
        "views": {name: view(files) for name, view in views.VIEWS.items()},
        "corrected": {name: make(files).state(3) for name, make in feeds.CORRECTED.items()},
    }
