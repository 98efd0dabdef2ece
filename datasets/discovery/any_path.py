"""Picking the call that reads a path."""

import collections
import contextlib
import glob
import importlib
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from towerfeed.datasets.images import image_files
from towerfeed.datasets.media.media_files import SOUNDS, VIDEOS
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.files import storage
from towerfeed.inputs.files.files import File, find
from towerfeed.inputs.files.known_files import each
from towerfeed.inputs.files.paths import Paths, expand, is_leftover, walk
from towerfeed.inputs.files.signatures import OTHER_DATA, kind_of, unreadable
from towerfeed.inputs.records import manifest
from towerfeed.inputs.sources.source import Source

_LOOKED_AT = 256  # files. The call that is picked checks the rest.
_UNPACKED = 8  # files, to see whether they hold JSON
_SHARDS = {
    "tfrecord": "from_tfrecords",
    "arrayrecord": "from_tfrecords",
    "tar": "from_webdataset",
    "parquet": "from_parquet",
    "arrow": "from_arrow",
    "megatron": "from_token_file",
    "lmdb": "from_lmdb",
}
_LAZY = "towerfeed.from_arrays({'x': array}, lazy=True)"
_NEEDS = {
    "libsvm": "is LibSVM text. Use towerfeed.from_libsvm, which needs num_features",
    "nnef": "is an NNEF tensor. Use towerfeed.from_nnef({'x': path}), which needs its name",
    "hdf5": f"is an HDF5 file. Open its arrays with h5py, and use {_LAZY}",
    "zarr": f"is a Zarr store. Open its arrays with zarr, and use {_LAZY}",
    "npy": "is a NumPy array. Use towerfeed.from_arrays({'x': np.load(path, mmap_mode='r')}), "
    "or for tokens towerfeed.from_token_file, which needs eos",
    "bin": "has no .idx beside it. If it holds tokens, use towerfeed.from_token_file, which needs "
    "dtype and eos",
    "words": "has two tab-separated columns. If the first line names them, use towerfeed.from_csv; "
    "for tokens and labels, towerfeed.from_tokens, which needs vectors and classes",
}
_CONTENT = {
    "hdf5": rb"\x89HDF",
    "npy": rb"\x93NUMPY",
    "nnef": rb"\x4e\xef\x01",
    "lmdb": rb"(?s).{16}\xde\xc0\xef\xbe",
    "image": rb"\xff\xd8\xff|\x89PNG",
    "libsvm": rb"(#.*\s+)*[-+.,\deE]+[ \t]+(qid|\d+):[-+.\d]",
    "json": rb"\s*[{\[]",
}
_JSON = rb"(\xef\xbb\xbf)?\s*[{\[]"
_MARKED_JSON = rb'\xef\xbb\xbf\s*(\[\s*)?\{\s*"[^"]*"\s*:'  # Its commas can pass for CSV's.
_BINARY = re.compile(rb"[\0-\x08]")
_OWN_FORMAT = "For your own format, use towerfeed.from_dataset or from_generator."
_ANNOTATION = (".json", ".xml", ".txt")
_NOTE = re.compile(r"\.(md|rst|pbtxt|py|ya?ml|html?|xml|svg)$|^(readme|licen[cs]e)", re.I)
# How the start of each kind of annotation file looks, and the call that reads it.
_OBJECTS = {
    ".json": (
        rb'(?s)\W*\{\s*"(info|licenses|images|categories|annotations)"\s*:(?!.*\}\s*\n\{)'
        rb'.*"(file_name|coco_url|bbox|supercategory|contributor|licenses)"',
        "from_coco(images, annotations)",
    ),
    ".xml": (rb"(?s).{0,200}<annotation[\s>].*<(size|object)>", "from_voc(root, split)"),
    ".txt": (rb"\W*\d+([ \t]+[01](\.\d+)?){4,}\s*(\d|$)", "from_yolo(path, split)"),
}
# Where such files lie that a walk would reach only after the photos, or take for hidden.
_BEHIND_PHOTOS = ("labels/*.txt", "labels/*/*.txt", "*/labels/*.txt", "*/_annotations.coco.json")


def from_path(
    path: Paths,
    *,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """Opens whatever `path` holds, with the `from_*` call for it. Content decides, where it can.

    If that call needs another argument, a DataError names the call and the argument.
    """
    path, files = storage.located(path, storage_options, download_dir, download_limit), []
    if isinstance(path, (str, os.PathLike)):
        path = storage.normalise(path, "path")
        if (source := _described_folder(path)) is not None:
            return source
        files = _telling(_files_in(path)) if os.path.isdir(path) else []
    files = files or _telling(expand(path))
    _warn_of_objects(path, files)
    try:
        return _by_content(path, files)
    except DataError:
        if any(".mds" in file.name for file in files) and _is_folder(path):
            return _call("from_mds", path)
        if (media := _media(path, files)) is None:
            raise
    return media


def _media(path: Paths, files: list[File]) -> Source | None:
    """Sounds or videos, if most of the files are. Tables beside them only describe them."""

    def kind(file: File) -> str | None:
        named = (k.noun for k in (VIDEOS, SOUNDS) if file.name.lower().endswith(k.suffixes))
        return kind_of(file) or (next(named, None) if _BINARY.search(file.head(4096)) else None)

    data = [f for f in files if not (f.name.lower().endswith(_ANNOTATION) or _NOTE.search(f.name))]
    kinds = collections.Counter(each(kind, data, files[0].is_remote))
    for found in (VIDEOS, SOUNDS):
        if 2 * kinds[found.noun] > len(data):
            if _is_folder(path) and any(f.name.lower().endswith(found.suffixes) for f in data):
                return _call(found.call, path)
            return _call(found.call, [f.path for f in expand(path) if kind(f) == found.noun])
    return None


def _by_content(path: Paths, files: list[File]) -> Source:
    kinds = each(_kind, files, files[0].is_remote)
    examples = dict(zip(kinds[::-1], files[::-1], strict=True))
    calls = {_SHARDS[kind]: file for kind, file in examples.items() if kind in _SHARDS}
    if len(calls) > 1:
        found = " and ".join(f"{file.path} (for {call})" for call, file in calls.items())
        raise DataError(f"There are several kinds of data: {found}. Pass the paths of one kind.")
    if "from_lmdb" in calls:
        if kinds.count("lmdb") > 1:
            raise DataError(f"{path} holds several LMDB databases. Pass the path of one.")
        return _call("from_lmdb", calls["from_lmdb"].path)
    if calls:
        return _call(next(iter(calls)), path)
    for kind, _ in collections.Counter(kinds).most_common():
        if kind == "image" and not _is_folder(path):
            images = [file.path for file in expand(path) if _kind(file) == "image"]
            return _call("from_images", images)
        if kind == "csv" and examples[kind].name.endswith(".txt"):  # In a folder it is skipped.
            tables = [file for file in expand(path) if not _NOTE.search(file.name)]
            if all(file.name.endswith(".txt") for file in tables):
                return _call("from_csv", [file.path for file in tables])
        if kind == "csv" and re.match(_MARKED_JSON, examples[kind].head(4096)):
            try:
                source = _call("from_csv", path)
            except DataError:
                continue
            warn(f"{examples[kind].path} is read as CSV, but looks like JSON. Use from_json.")
            return source
        if kind == "csv":
            return _table("from_csv", path, examples[kind])
        if kind == "image":
            return _call("from_images", path)
        if kind in _NEEDS:
            raise DataError(f"{examples[kind].path} {_NEEDS[kind]}.")
    data = [file for file, kind in zip(files, kinds, strict=True) if kind != "note" and file.size]
    if tables := _json_files(data):
        return _table("from_json", path, tables[0])
    file = examples.get(None, files[0])
    if kind_of(file) not in (None, "empty", "gzip", "zlib") or file.head() == bytes(512):
        raise unreadable(file, "cannot be read")
    raise DataError(
        f"{file.path} is in no format that from_path knows. For MNIST and the other named data "
        "sets, use towerfeed.load; for your own format, towerfeed.from_dataset or from_generator."
    )


def _is_folder(path: Paths) -> bool:
    if not isinstance(path, str) or not storage.is_url(path):
        return isinstance(path, str) and os.path.isdir(path)
    return not re.search(r"[*?[{]", path) and find(path) is None


def _warn_of_objects(path: Paths, files: list[File]) -> None:
    """from_path does not read objects, since it gives these folders as it always has."""
    if not any(file.name.lower().endswith(image_files.SUFFIXES) for file in files):
        return
    found = [file for file in files if file.name.endswith(_ANNOTATION)]
    for pattern in (*_BEHIND_PHOTOS, "_annotations.coco.json") if isinstance(path, str) else ():
        names = itertools.islice(glob.iglob(f"{glob.escape(str(path))}/{pattern}"), _UNPACKED)
        found += (File.at(name) for name in names if os.path.isfile(name))
    for suffix, (start, call) in _OBJECTS.items():
        for file in [file for file in found if file.name.endswith(suffix)][-_UNPACKED:]:
            with contextlib.suppress(OSError):
                if re.match(start, file.head(4096)):
                    warn(f"from_path leaves out the objects in {file.path}. Use towerfeed.{call}.")
                    return


def _call(name: str, *arguments: Any) -> Source:
    """Through the package, which imports a reader only when it is used."""
    try:
        return getattr(importlib.import_module("towerfeed"), name)(*arguments)
    except DataError as error:
        if re.search(r"(?i)\bpass \w+=", str(error)):  # from_path and the commands take none.
            error.args = (f"{error} For that, open it with towerfeed.{name}.",)
        raise


def _start(file: File) -> bytes:
    """The first bytes of what a file holds, which are unpacked if it is gzip or zstd."""
    if kind_of(file) not in ("gzip", "zstd"):
        return file.head(4096)
    from towerfeed.datasets.tables import unpacking  # It needs an extra.

    try:
        return unpacking.unpacked(file, unpacking.codec_of(file)).read(4096)
    except OSError:  # Then only the name is left to go by.
        return b"{" if ".json" in file.name.lower() else file.head(4096)


def _json_files(files: list[File]) -> list[File]:
    """Those that are JSON, among the first few, unless they are the fewer."""
    first = files[:_UNPACKED]
    found = [file for file in first if re.match(_JSON, _start(file))]
    return found if 2 * len(found) >= len(first) else []


def _binary_named(error: DataError, path: Paths) -> File | None:
    """The file that a reader of text failed on, if it is neither text nor named as a table."""
    with warnings.catch_warnings(action="ignore"):  # The reader has given them.
        named = [
            file for file in expand(path) if re.match(re.escape(file.path) + "[ ,]", str(error))
        ]
    others = (file for file in named if not re.search(r"(?i)\.([ct]sv|json)", file.name))
    return next((file for file in others if _BINARY.search(_start(file))), None)


def _table(call: str, path: Paths, table: File) -> Source:
    """`_call` for a reader of text, whose error for a binary file would advise on encodings."""
    try:
        return _call(call, path)
    except DataError as error:
        if not (binary := _binary_named(error, path)):
            raise
        what = OTHER_DATA.get(kind_of(binary) or "", f"is not text. {_OWN_FORMAT}")
        if not table.name.lower().endswith(".json"):  # Beside other files, it may be no table.
            what += f" To read only the table beside it, use towerfeed.{call}({table.path!r})."
        raise DataError(f"{binary.path} {what}") from error


def _member(folder: str, name: str) -> File | None:
    try:
        return find(folder.rstrip("/") + f"/{name}")
    except (MissingDataError, PermissionError):  # Some servers refuse what they do not have.
        return None


def _described_folder(path: str) -> Source | None:
    """The source, if `path` is a folder with a file that says what it holds."""
    if not os.path.isdir(path) and (not storage.is_url(path) or re.search(r"[*?{]", path)):
        return None
    if _member(path, manifest.FILE_NAME):
        return _call("from_records", path)
    if _member(path, "dataset_dict.json") or (
        _member(path, "state.json") and _member(path, "dataset_info.json")
    ):
        return _call("from_arrow", path)
    if any(_member(path, name) for name in ("zarr.json", ".zarray", ".zgroup")):
        raise DataError(f"{path} {_NEEDS['zarr']}.")
    # TFDS keeps name/config/version. Deeper searches would list every class of a photo folder.
    pattern = glob.escape(path)
    for below in ((), ("*.*.*",), ("*", "*.*.*"), ("*", "*", "*.*.*")):
        if len(below) > 1 and len(glob.glob(os.path.join(pattern, "*", ""))) > 16:
            break
        for info in glob.glob(os.path.join(pattern, *below, "dataset_info.json")):
            if splits := _tfds_splits(info):
                if len(splits) > 1:
                    raise DataError(
                        f"{path} is a TFDS folder with the splits {', '.join(splits)}. Use "
                        "towerfeed.from_tfds, which needs split, or pass one split's files."
                    )
                return _call("from_tfds", path, splits[0])
    return None


def _tfds_splits(info: str) -> list[str]:
    """Empty for what from_tfds does not read: Hugging Face's file of this name, or ArrayRecords."""
    try:
        facts = json.loads(File.at(info).read())
        readable = facts.get("fileFormat", "tfrecord") == "tfrecord"
        return [split["name"] for split in facts["splits"]] if readable else []
    except (ValueError, LookupError, TypeError, AttributeError):
        return []


def _files_in(folder: str) -> Iterator[File]:
    """Links to nothing and pipes are left for the call that is picked to judge."""
    return (
        File.at(name) for name in walk(folder) if os.path.isfile(name) and not is_leftover(name)
    )


def _telling(files: Iterable[File]) -> list[File]:
    """The first files. Annotations are counted apart, since a folder of them may come first."""
    data, annotations = list[File](), list[File]()
    for file in files:
        kept = annotations if file.name.lower().endswith(_ANNOTATION) else data
        if len(kept) < _LOOKED_AT:
            kept.append(file)
        if len(data) == _LOOKED_AT:
            break
    return data + annotations


def _kind(file: File) -> str | None:
    name = file.name.lower()
    if name.endswith(image_files.SUFFIXES):
        return "image"
    if _NOTE.search(name):
        return "note"
    if (kind := kind_of(file)) in _SHARDS:
        return kind
    if name.removesuffix(".gz").endswith((".csv", ".tsv")):
        return "csv"
    if name.endswith(".bin"):
        indexed = _member(os.path.dirname(file.path), file.name[:-4] + ".idx")
        return "megatron" if indexed else "bin"
    head = b"" if kind else file.head(4096)
    found = next((kind for kind, start in _CONTENT.items() if re.match(start, head)), None)
    lines = head.splitlines()[: None if file.size == len(head) else -1]
    if found or len(lines) < 2 or b"\0" in head:
        return found
    for mark in b"\t;,":
        if (count := lines[0].count(mark)) and all(x.count(mark) >= count for x in lines if x):
            return "words" if (mark, count) == (ord("\t"), 1) else "csv"
    return None
