"""`towerfeed index`: stores the shards' indexes beside them, for other machines to use."""

import os

from absl.flags import FlagValues

from towerfeed.datasets.discovery.any_path import from_path
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import index_cache


def run(flags: FlagValues, path: str) -> None:
    with index_cache.beside_data() as written:
        try:
            from_path(path)
        except DataError as error:  # An index also serves a call that needs keys or fill.
            if not written:
                raise
            warn(str(error))
    folders = sorted({os.path.dirname(index) for index in written})
    if folders:
        print(f"Stored the index of {len(written)} file(s) in {', '.join(folders)}.")
    else:
        print(f"{path} needs no index.")
