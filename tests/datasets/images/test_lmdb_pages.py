import io
import random
import struct

import lmdb
import pytest

from towerfeed.datasets.images.lmdb_pages import holds_all_entries

VERSIONS = [{"lib_version": 0}, {"lib_version": 1}] if lmdb.__version__ >= "3" else [{}]


def written(folder, sizes, **options):
    """A database's bytes, its values and its page size."""
    values = [random.Random(n).randbytes(size) for n, size in enumerate(sizes)]
    with lmdb.open(str(folder), map_size=2**26, **options) as env, env.begin(write=True) as txn:
        for number, value in enumerate(values):
            txn.put(b"%07d" % number, value)
        page_size = env.stat()["psize"]
    return (folder / "data.mdb").read_bytes(), values, page_size


@pytest.mark.parametrize("options", VERSIONS)
@pytest.mark.parametrize("sizes", [[20], [300] * 200, [50, 30_000], [9000, 20] * 30])
def test_a_cut_passes_only_if_every_value_is_left(tmp_path, sizes, options):
    content, values, page_size = written(tmp_path, sizes, **options)
    needed = max(content.index(value) + len(value) for value in values)
    assert holds_all_entries(io.BytesIO(content), len(content))
    for keep in [*range(0, needed, page_size // 2), needed - 1]:
        assert not holds_all_entries(io.BytesIO(content[:keep]), keep)


def test_pages_that_form_a_loop_are_refused(tmp_path):
    content, _, page_size = written(tmp_path, [300] * 200, **VERSIONS[0])
    content = bytearray(content)
    (root,) = (n for n in range(len(content) // page_size) if content[n * page_size + 10] == 1)
    (node,) = struct.unpack_from("=H", content, root * page_size + 16)
    struct.pack_into("=I", content, root * page_size + node, root)
    assert not holds_all_entries(io.BytesIO(content), len(content))
