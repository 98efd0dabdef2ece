"""`towerfeed verify`: reads and decodes every row, to list what is wrong."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import tqdm
from absl.flags import FlagValues

from towerfeed.commands import target
from towerfeed.datasets.discovery import records_2017
from towerfeed.datasets.discovery.any_path import from_path
from towerfeed.datasets.discovery.search import Search
from towerfeed.datasets.images.images import from_images
from towerfeed.datasets.media.media_files import MediaFiles
from towerfeed.inputs.base.cores import cores
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.extras import MissingExtraError
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.base.threads import Threads, check_cancelled
from towerfeed.inputs.catalog import registry
from towerfeed.inputs.columns.schema import Batch, Role
from towerfeed.inputs.files import paths, signatures, storage
from towerfeed.inputs.inspect.captions import printable
from towerfeed.inputs.media import sound, video
from towerfeed.inputs.media.containers import Undecodable
from towerfeed.inputs.pictures import batch, picture
from towerfeed.inputs.records import manifest
from towerfeed.inputs.records.record_table import RecordTable, table_of
from towerfeed.inputs.sources import blocks
from towerfeed.inputs.sources.source import Read, Reader, Source
from towerfeed.inputs.sources.user_source import as_source

_SHARD_KINDS = ("tfrecord", "arrayrecord", "tar", "parquet", "arrow")
_SHARD_SUFFIXES = (".tfrecord", ".tfrecords", ".array_record", ".tar", ".tgz", ".parquet", ".arrow")


class _FaultFinder:
    def __init__(self, source: Source, decoders: Threads, bar: tqdm.tqdm) -> None:
        self._source, self._decoders, self._bar = source, decoders, bar
        self.starts = source.access.runs
        self.found: list[tuple[int, str]] = []
        try:
            sample = target.sampled_files(source)
            self._keys = set(target.pictures_in(sample))
            self._media = target.media_columns(source, sample)
        except (DataError, OSError):  # The search will come to it.
            self._keys, self._media = set(), {}
        # Not `column_with`: a column that is only called "images" may hold links or names.
        self._image = next((n for n, c in source.schema.items() if c.role is Role.IMAGE), "image")
        self._keys |= {n for n, c in source.schema.items() if n == self._image and c.is_text}

    def runs(self, first: int, stop: int) -> None:
        picture.FINDS_HIDDEN_DAMAGE.set(True)  # The pool's threads are ours alone.
        step = blocks.rows_per_block(self._source.row_bytes)
        for low, high in itertools.pairwise(self.starts[first : stop + 1].tolist()):
            try:
                with self._open() as read:
                    for at in range(low, high, step):
                        for rows, columns in self._read(read, np.arange(at, min(at + step, high))):
                            self._decode(rows, columns)
                            self._check_media(rows, columns)
            except (DataError, OSError) as error:
                self.found.append((low, str(error)))
            self._bar.update(high - low)

    def _open(self) -> Reader:
        """Local sounds and videos may be too large for a row, so their decoders get their paths."""
        if isinstance(source := self._source, MediaFiles) and source.lazy:
            paths = source.paths
            return contextlib.nullcontext(
                lambda rows: {
                    n: np.array([paths[row] for row in rows], object) for n in self._media
                }
            )
        return source.open()

    def _where(self, row: int) -> str:
        return f"{self._source.origin(row) or self._source.name} (row {row})"

    def _check_media(self, rows: np.ndarray, columns: Batch) -> None:
        def check(at: int, _: int) -> None:
            role, row, file = files[at]
            try:
                (sound if role is Role.AUDIO else video).check(file)
            except Undecodable as error:
                cause = f"is not usable {role.name.lower()}: {error}"
                self.found.append((row, f"{self._where(row)} {cause}"))
            except (DataError, OSError) as error:
                self.found.append((row, str(error)))
            except MissingExtraError as error:
                warn(f"The {role.name.lower()} in {self._source.name} is not checked. {error}")

        files = [
            (role, row, file)
            for name, role in self._media.items()
            for row, file in zip(rows.tolist(), columns[name].tolist(), strict=True)
        ]
        self._decoders.spread(check, len(files))

    def _read(self, read: Read, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Batch]]:
        """Where rows are read singly, a bad one hides no other."""
        check_cancelled()
        try:
            yield rows, read(rows)
        except (DataError, OSError) as error:
            if not self._source.access.singly:
                raise
            if len(rows) == 1:
                self.found.append((int(rows[0]), str(error)))
            for half in np.array_split(rows, 2) if len(rows) > 1 else ():
                yield from self._read(read, half)

    def _decode(self, rows: np.ndarray, columns: Batch) -> None:
        """Decodes the columns of pictures, and checks JPEGs in any other, also in lists."""

        def decode(at: int, _: int) -> None:
            name, row, data = files[at]
            failures = batch.decode([data])[1] if name in self._keys else {}
            if cause := failures.get(0) or picture.hidden_damage(data):
                where = self._where(row)
                where = where if name == self._image else f"{name!r} of {where}"
                self.found.append((row, str(picture.Unreadable(where, cause))))

        files = [
            (name, row, data)
            for name, column in self._source.schema.items()
            if column.is_text and name not in self._media
            for row, value in zip(rows.tolist(), columns[name], strict=True)
            for data in (value.ravel().tolist() if column.shape else [bytes(value)])
            if name in self._keys or data.startswith(picture.JPEG_START)
        ]
        self._decoders.spread(decode, len(files))


def _faults(source: Source) -> list[str]:
    """One message for each bad image, and for each unit or row that cannot be read, in order."""
    bar = tqdm.tqdm(total=len(source), unit="row", leave=False, disable=None)
    with (
        bar,
        Threads(cores(), "decode") as decoders,
        Threads(source.access.threads, "read") as pool,
    ):
        finder = _FaultFinder(source, decoders, bar)
        # Long runs, since a compressed file's units are quickest in their order.
        count = len(finder.starts) - 1
        pool.spread(finder.runs, count, max(1, count // (8 * pool.count)))
    return list(dict.fromkeys(message for _, message in sorted(finder.found)))


def _problems(source: Source) -> list[str]:
    if not isinstance(source, RecordTable):
        return _faults(source)
    has_bytes = any(column.is_text for column in source.schema.values())
    return source.problems() or (_faults(source) if has_bytes else [])


def _report(problems: list[str]) -> int:
    for problem in dict.fromkeys(problems):
        print(f"PROBLEM  {printable(problem)}")
    return int(bool(problems))


def run_on(flags: FlagValues, sources: target.Sources) -> int:
    problems = []
    for title, source in sources.items():
        problems += (found := _problems(source))
        if not found:
            print(f"ok       {printable(title)}: {len(source)} rows")
    return _report(problems)


def run_broken(flags: FlagValues, path: target.Path, error: DataError) -> int:
    """Opening stops at the first bad shard, so each is opened by itself."""
    try:
        with warnings.catch_warnings(action="ignore"):
            files = paths.expand(path, _SHARD_SUFFIXES)
    except DataError:  # Among photos, a link to nothing or a Git LFS pointer is one bad file.
        with contextlib.suppress(ValueError):
            if problems := _faults(from_images(path)):
                return _report(problems)
        raise error from None
    kinds = {file: signatures.kind_of(file) for file in files}
    named = any(file.name.removesuffix(".gz").endswith(_SHARD_SUFFIXES) for file in files)
    if len(files) == 1 or not (named or set(kinds.values()) & set(_SHARD_KINDS)):
        if not named and str(error).startswith(f"{files[0].path} is in no format"):
            raise error
        return _report([str(error)])
    problems = []
    for file in files:
        try:
            problems += _faults(from_path(file.path)) if kinds[file] != "empty" else []
        except DataError as fault:
            problems.append(str(fault))
    return _report(problems or [str(error)])


def _others(folder: str, names: list[str]) -> Iterator[tuple[str, Callable[[], Source | None]]]:
    """What may be there besides our records, and how to open it."""
    for dataset in map(registry.get, names):
        for split in dataset.splits:
            yield f"{dataset.name} {split}", functools.partial(dataset.open_split, folder, split)
    search = Search(folder, "mnist")
    for name in records_2017.names(search):
        yield name, functools.partial(records_2017.open_named, search, name, 10)


def run(flags: FlagValues) -> int:
    folder = storage.normalise(flags.data_dir)
    tables, good, problems = manifest.read(folder), 0, []
    for table, entry in tables.items():
        found = _problems(table_of(folder, table, entry))
        problems += found
        if not found:
            good += 1
            print(f"ok       {table}: {entry.rows} records in {len(entry.shards)} file(s)")
    if not tables and storage.exists(folder) and (shards := _our_shards(folder)):
        problems.append(f"{shards[0]} has no {manifest.FILE_NAME} beside it. Convert again.")
    names = [flags.dataset] if flags["dataset"].present else registry.names()
    for title, open_source in _others(folder, names):
        try:
            source = as_source(open_source())
            problems += (found := _faults(source))
            if not found:
                good += 1
                print(f"ok       {title}: {len(source)} rows in {source.name}")
        except registry.SplitNotFoundError:
            continue
        except DataError as error:
            if not storage.exists(folder):
                raise
            problems.append(str(error))
    if not good and not problems:
        raise registry.SplitNotFoundError(
            f"{folder} holds no records and no known data set. Check --data_dir."
        )
    return _report(problems)


def _our_shards(folder: str) -> list[str]:
    ours = re.compile(".*" + manifest.SHARD_SUFFIX)
    return [path for path in Search(folder, "mnist").paths if ours.fullmatch(path)]
