"""Keys of what lies behind a source's rows, for `Source.content_key`."""

from collections.abc import Sequence

from towerfeed.inputs.columns.schema import Batch, Schema
from towerfeed.inputs.files import index_cache
from towerfeed.inputs.files.files import File
from towerfeed.inputs.rows.identity import value_key

SAMPLED_FILES = 1024


def files_key(files: Sequence[File]) -> str:
    """A hash of the files' paths, sizes and times, in order, and of samples of their bytes.

    Of more than SAMPLED_FILES, that many are sampled, and all that have no time. Raises DataError
    if one of those has changed since it was opened.
    """
    spread = set(range(0, len(files), -(-len(files) // SAMPLED_FILES) or 1))
    sampled = [file for at, file in enumerate(files) if at in spread or not file.stamp]
    index_cache.outwait_tick(sampled)
    # A signed URL is another in each run.
    paths = [file.path.partition("?")[0] if file.is_remote else file.path for file in files]
    versions = [file.size for file in files], [file.stamp for file in files]
    return value_key([paths, *versions, index_cache.sample_hashes(sampled)])


def arrays_key(columns: Batch) -> str:
    """A hash of the names, types, shapes and whole content of columns of any kind."""
    return value_key(dict(columns))


def schema_key(schema: Schema) -> str:
    """A hash of all that the columns declare, in their order."""
    return value_key(dict(schema))
