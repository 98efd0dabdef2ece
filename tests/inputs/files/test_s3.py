import os
import pickle

from tests import s3
from towerfeed.inputs.files import paths, storage
from towerfeed.inputs.files.files import File

bucket = s3.bucket


def test_options_follow_paths_and_files(bucket):
    for name in ("b.bin", "a.bin", "c/d.bin"):
        bucket.put(f"data/{name}", name.encode())
    for pattern in ("data", "data/**/*.bin", "data/{a,b,c/d}.bin"):
        found = paths.expand(storage.located(f"{bucket.url}/{pattern}", bucket.options))
        copies = pickle.loads(pickle.dumps(found))
        assert [file.read() for file in copies] == [b"a.bin", b"b.bin", b"c/d.bin"]
    beside = os.path.join(os.path.dirname(copies[0].path), "new")
    with storage.write_atomically(beside) as stream:
        stream.write(b"new")
    assert File.at(beside).read() == b"new"
