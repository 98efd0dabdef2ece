"""`towerfeed index`: stores the shards' indexes beside them, for other machines to use."""

import os

from absl.flags import FlagValues

from towerfeed.datasets.sources import index_cache
from towerfeed.datasets.sources.any_path import from_path


def run(flags: FlagValues, path: str) -> None:
    with index_cache.beside_data() as written:
        from_path(path)
    folders = sorted({os.path.dirname(index) for index in written})
    if folders:
        print(f"Stored the index of {len(written)} file(s) in {', '.join(folders)}.")
    else:
        print(f"{path} needs no index.")
