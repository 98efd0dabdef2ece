import os

import google_crc32c
import numpy as np
import pytest

from tests.builders import save
from towerfeed.inputs.files import bulk


@pytest.fixture
def files(tmp_path):
    rng = np.random.default_rng(0)
    contents = [rng.bytes(size) for size in [0, 1, 1, *rng.integers(2, 9000, 70)]]
    before = len(os.listdir("/dev/fd"))
    yield [str(save(tmp_path / f"\xe9 {n}", c)) for n, c in enumerate(contents)], contents
    assert len(os.listdir("/dev/fd")) <= before


def test_whole_files_are_read_exactly_or_not_at_all(files, tmp_path):
    paths, contents = files
    assert bulk.whole_files(paths, 9000) == contents
    assert bulk.whole_files(paths, 8000) is None
    for odd in (tmp_path, tmp_path / "missing"):
        assert bulk.whole_files([*paths[:40], str(odd), *paths[40:]], 9000) is None


def test_ranges_come_end_to_end_with_their_checksums(files):
    paths, contents = files
    offsets = [len(content) // 3 for content in contents]
    parts = [content[at : 2 * at] for content, at in zip(contents, offsets, strict=True)]
    out = np.zeros(sum(offsets), np.uint8)
    assert bulk.read_spans(paths, offsets, offsets, out) == list(map(google_crc32c.value, parts))
    assert out.tobytes() == b"".join(parts)
    assert bulk.read_spans(paths[:3], [0, 0, 0], [0, 1, 2], out) is None
    assert bulk.read_spans([paths[1] + "x"], [0], [1], out) is None
    with pytest.raises(ValueError, match="do not fit"):
        bulk.read_spans(paths, offsets, offsets, out[1:])


def test_pieces_are_cut_only_from_inside_the_buffer():
    raw = np.arange(9, dtype=np.uint8)
    assert bulk.cut(raw, [0, 3, 9, 8], [2, 3, 9, 9]) == [b"\0\1", b"", b"", b"\x08"]
    for start, stop in [(-1, 2), (5, 4), (5, 10)]:
        with pytest.raises(IndexError):
            bulk.cut(raw, [start], [stop])
