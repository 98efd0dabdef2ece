"""affNIST: MNIST digits under random affine transformations, on 40 x 40 pixels.

To convert: python -m towerfeed.datasets.affnist --data_dir=D [--download]

Only the transformed set is served. The "just centred" files, which have the same names, are
MNIST with a border: use dataset="mnist" with pad=6.
"""

import functools
import io
import re
from typing import IO, NamedTuple

import numpy as np
import xxhash

from towerfeed.datasets.conversion import convert
from towerfeed.datasets.conversion.download import Download
from towerfeed.datasets.discovery import records_2017
from towerfeed.datasets.discovery.search import Search, canonical, the_same
from towerfeed.inputs.base.checks import optional
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.catalog.registry import Dataset
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.files.raw_files import REPLACE, RawFile
from towerfeed.inputs.sources.access import Access
from towerfeed.inputs.sources.content import raw_files_key, source_key
from towerfeed.inputs.sources.parted import PartedSource, part_in_memory
from towerfeed.inputs.sources.source import Keys, Reader, Source
from towerfeed.inputs.transforms.small.recipe import Recipe

_STEMS = {
    "train": "training",
    "validation": "validation",
    "test": "test",
    "train_and_validation": "training_and_validation",
}
MIRRORS = ("https://www.cs.toronto.edu/~tijmen/affNIST/32x/transformed/",)
DOWNLOADS = tuple(Download(split, f"{stem}_batches.zip", None) for split, stem in _STEMS.items())
_OFFICIAL_BATCHES = 32
_SCHEMA = {"image": Column((40, 40, 1), np.uint8, "HWC"), "label": Column((), np.int32)}
_SIDE = 40
_BORDER = 6
_MAX_BYTES = 2**32


class _Survey(NamedTuple):
    """`content` does not depend on the order of the rows, so that packagings can be compared."""

    file: RawFile
    rows: int
    kind: str
    content: int


class _Digits(NamedTuple):
    """`kind` is "transformed", "centred" (MNIST with a border) or "original" (28 x 28)."""

    images: np.ndarray
    labels: np.ndarray
    kind: str


def _parse(stream: IO[bytes], name: str) -> _Digits:
    """A MATLAB file with one struct, `affNISTdata`, that has one example a column."""
    loadmat = optional("scipy.io", "affnist").loadmat
    try:
        struct = loadmat(stream, variable_names=["affNISTdata"])["affNISTdata"][0, 0]
        pixels, labels = struct["image"].T, struct["label_int"].ravel()
        if pixels.shape[1] == 28 * 28:
            return _Digits(pixels, labels, "original")
        images = pixels.astype(np.uint8, copy=False).reshape(len(pixels), _SIDE, _SIDE, 1)
        if pixels.dtype != np.uint8 and not np.array_equal(images.reshape(pixels.shape), pixels):
            raise ValueError("its pixels are not whole numbers from 0 to 255")
        if len(labels) != len(images) or not len(images):
            raise ValueError(f"it has {len(images)} images and {len(labels)} labels")
        if not np.isin(labels, range(10)).all():
            raise ValueError("its labels are not all digits")
    except Exception as error:  # SciPy raises many kinds for a damaged file.
        raise DataError(
            f"{name} is not a whole affNIST file ({type(error).__name__}: {error}). {REPLACE}"
        ) from error
    inked = images.max(axis=0)
    inked[_BORDER:-_BORDER, _BORDER:-_BORDER] = 0
    field = "human_readable_transform"
    varied = field in struct.dtype.names and np.ptp(struct[field], axis=1).any()
    return _Digits(
        images, labels.astype(np.int32), "transformed" if inked.any() or varied else "centred"
    )


def _read(file: RawFile) -> _Digits:
    data = io.BytesIO(file.read(_MAX_BYTES)) if file.sequential else None
    with file.open() as stream:
        return _parse(data or stream, file.name)


def _survey(file: RawFile) -> _Survey:
    images, labels, kind = _read(file)
    rows = np.ascontiguousarray(images).reshape(len(images), -1)
    pairs = zip(rows, labels.tolist(), strict=True)
    content = sum(xxhash.xxh3_64_intdigest(row.data, label) for row, label in pairs)
    return _Survey(file, len(labels), kind, content)


class _Files(PartedSource):
    """A MATLAB file can only be read whole, so each is one part."""

    def __init__(self, surveys: list[_Survey]) -> None:
        more = f" and {len(surveys) - 1} more" if len(surveys) > 1 else ""
        access = Access(threads=min(2, len(surveys)))  # Each holds a whole file.
        super().__init__(surveys[0].file.name + more, _SCHEMA, [s.rows for s in surveys], access)
        self._files = [survey.file for survey in surveys]
        self.content = sum(survey.content for survey in surveys)

    def content_key(self) -> str:
        return source_key(self, raw_files_key(self._files))

    def open_part(self, part: int, keys: Keys) -> Reader:
        digits = _read(self._files[part])
        return part_in_memory({"image": digits.images, "label": digits.labels})


def open_split(data_dir: str, split: str) -> Source:
    """From a folder or zip of numbered batches, or from one file."""
    stem = canonical(_STEMS[split])
    search = Search(data_dir, "affnist", archives=f"(?<!and-){stem}-(batches|mat)")
    surveys = [_survey(file) for file in search.find(rf"{stem}-batches/\d+-mat|{stem}-mat")]
    batches: dict[int, list[_Survey]] = {}
    sources = []
    for survey in (survey for survey in surveys if survey.kind == "transformed"):
        if number := re.search(r"(?:^|/)(\d+)-mat$", canonical(survey.file.unpacked_path)):
            batches.setdefault(int(number[1]), []).append(survey)
        else:
            sources.append(_Files([survey]))
    if batches:
        numbers = range(1, min(max(batches), 10_000) + 1)
        search.complete(
            {f"{n}.mat": [s.file for s in batches.get(n, [])] for n in {*numbers, *batches}}
        )
        chosen = [
            the_same(batches[n], lambda s: s.file.name, lambda s: s.content)
            for n in sorted(batches)
        ]
        sources.insert(0, _Files(chosen))
        if len(batches) != _OFFICIAL_BATCHES:
            warn(
                f"{sources[0].name}: {len(batches)} batch files, where affNIST has "
                f"{_OFFICIAL_BATCHES}."
            )
    if sources:
        return the_same(sources, lambda source: source.name, lambda source: source.content)
    if surveys:
        raise MissingDataError(
            f"{surveys[0].file.name} is affNIST's {surveys[0].kind} set, not the transformed one "
            f"of the same name. Get {_STEMS[split]}_batches.zip with --download; for centred "
            "digits, use dataset='mnist' with pad=6."
        )
    raise search.not_found(split, f"{_STEMS[split]}_batches or {_STEMS[split]}.mat, zipped or not")


DATASET = Dataset(
    "affnist",
    open_split,
    Recipe(),
    num_classes=10,
    takes=("shift",),
    splits=tuple(_STEMS),
    open_ready_made=functools.partial(records_2017.open_digits, side=40),
    shard_rows=80_000,
)

if __name__ == "__main__":
    convert.main(DATASET, DOWNLOADS, MIRRORS)
