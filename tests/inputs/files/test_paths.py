import gzip
import warnings

import fsspec
import pytest

from benchmarks.server import serving
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.files import paths, signatures
from towerfeed.inputs.files.files import File

NAMES = [
    "s-08.tar",
    "s-09.tar",
    "s-10.tar",
    "sub/bare",
    "_SUCCESS",
    ".git/x",
    "README.md",
    "i.json",
]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


@pytest.fixture(params=["local", "http", "memory"])
def root(request, tmp_path):
    for name in NAMES:
        (tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "d" / name).write_bytes(b"x")
        fsspec.filesystem("memory").pipe_file(f"{tmp_path}/d/{name}", b"x")
    with serving(tmp_path) as server:
        roots = {"local": tmp_path, "http": server.url, "memory": f"memory:/{tmp_path}"}
        yield f"{roots[request.param]}/d"


def test_each_form_of_paths(root):
    def found(given):
        return [file.path.removeprefix(root + "/") for file in paths.expand(given, [".tar"])]

    for whole in (root, root + "/", root + "/*"):
        with pytest.warns(UserWarning, match="Skipped 2 .* README.md, i.json"):
            assert found(whole) == NAMES[:4]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert found(root + "/s-*.tar") == found(root + "/s-{08..10}.tar") == NAMES[:3]
        assert found(root + "/s-{10,08}.tar") == ["s-10.tar", "s-08.tar"]
        assert found([root + "/sub", root + "/_SUCCESS"]) == ["sub/bare", "_SUCCESS"]
        assert found(root + "/*.json") == ["i.json"]
    with pytest.raises(MissingDataError, match=r"s-11\.tar does not exist"):
        found(root + "/s-{09..11}.tar")
    with pytest.raises(MissingDataError, match="No file matches"):
        found(root + "/t-*")


def test_odd_local_names_and_links(tmp_path):
    folder = tmp_path / "a[1]{x,y}"
    folder.mkdir()
    for number in (9, 10):
        (folder / str(number)).write_bytes(b"x")
    (folder / "loop").symlink_to(folder)
    assert [file.name for file in paths.expand(folder)] == ["10", "9"]
    (tmp_path / "plain").symlink_to(folder)
    assert [file.name for file in paths.expand(f"{tmp_path}/plain/{{9..10}}")] == ["9", "10"]
    (folder / "gone").symlink_to("nowhere")
    with pytest.raises(MissingDataError, match="gone is a link to nothing"):
        paths.expand(folder)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(ValueError, match="empty list"):
        paths.expand([])
    with pytest.raises(ValueError, match="more than"):
        paths.expand("{0..99999}-{0..99999}")
    with pytest.raises(MissingDataError, match="holds no files"):
        paths.expand(tmp_path)
    for name in ("train-0.parquet", "test-0.parquet"):
        (tmp_path / name).write_bytes(b"PAR1")
    with pytest.warns(UserWarning, match="named as test and train"):
        paths.expand(tmp_path)
    with pytest.raises(DataError, match="only files of other types"):
        paths.expand(tmp_path, [".tar"])
    (tmp_path / "x.tar").write_bytes(POINTER)
    with pytest.raises(DataError, match=r"x\.tar is a Git LFS pointer"):
        paths.expand(tmp_path / "*.tar")


def test_real_files_are_told_apart(shared):
    for pattern, kind in {
        "arrayrecord-c4/*": "arrayrecord",
        "arrow-tokens/*.arrow": "arrow",
        "megatron/*.idx": "megatron",
        "megatron/*.bin": None,
        "parquet-*/*": "parquet",
        "tfrecord-[gist]*/*": "tfrecord",
        "webdataset-*/*": "tar",
    }.items():
        assert set(map(signatures.kind_of, paths.expand(shared / "shards" / pattern))) == {kind}


def test_an_unreadable_file_is_named_for_what_it_is(tmp_path):
    for content, message in {
        b"\n<!DOCTYPE html>": "is a web page",
        gzip.compress(b"PAR1"): "from_parquet",
        b"noise": "is odd",
    }.items():
        (tmp_path / "a").write_bytes(content)
        assert message in str(signatures.unreadable(File.at(tmp_path / "a"), "is odd", "tar"))
