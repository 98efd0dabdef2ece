"""Documents of tokens, read in place from Megatron's files or from flat ones."""

import contextlib
import functools
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from towerfeed.datasets.formats import npy
from towerfeed.datasets.text.token_doubts import doubt_of
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError, MissingDataError
from towerfeed.inputs.base.limits import MAX_LISTED_ROWS
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.columns.gather import gather_runs
from towerfeed.inputs.columns.ragged import Ragged, offsets_of
from towerfeed.inputs.columns.schema import Column, Take
from towerfeed.inputs.files import mapping, signatures, storage, urls
from towerfeed.inputs.files.files import File, read_joined
from towerfeed.inputs.files.index_cache import Index, indexes, outwait_tick, sample_hashes
from towerfeed.inputs.files.known_files import each, file_or_none
from towerfeed.inputs.files.mapped_index import mapped_index
from towerfeed.inputs.files.paths import Paths, describe, expand
from towerfeed.inputs.sources.access import Access, How
from towerfeed.inputs.sources.content import files_key, source_key
from towerfeed.inputs.sources.facts import Fact
from towerfeed.inputs.sources.fingerprint import fingerprint_of
from towerfeed.inputs.sources.source import Keys, Reader, Source
from towerfeed.inputs.sources.spans import Spans, SpansByKey

_SCAN_TOKENS = 2**22
_LONG_TOKENS = 2**20  # Hardly a document has more.
_SHORT_TOKENS = 64  # Documents hardly have fewer on average.
# llm.c's header has 256 int32: a number that tells the tokens' type, a version, and their count.
_LLM_C = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
_LLM_C_BYTES = 1024
_IDX_MAGIC = b"MMIDIDX\0\0"
_IDX_HEADER = struct.Struct("<9sQBQ")  # magic, version, type, sequences
# 6 and 7 are floats. 9 and 10 come from fairseq, where the format began.
_IDX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_IDX_CHUNK = 2**18
_GAP_TOKENS = 2**12  # Remote spans that are nearer share a request.
_REMEDY = "Restore it, or tokenise the text again."


class _MegatronIndex:
    """The .idx file that says where the documents of a Megatron .bin lie."""

    def __init__(self, index: File) -> None:
        head, fixed = index.head(_IDX_HEADER.size + 8), _IDX_HEADER.size
        if head.strip(b"\0") and not _IDX_MAGIC.startswith(head[: len(_IDX_MAGIC)]):
            raise DataError(
                f"{index.path} is not a Megatron index, which starts with MMIDIDX. To read its "
                ".bin as a flat file of tokens, pass that, with dtype and eos."
            )
        damaged = f"{index.path} is cut short or damaged"
        if len(head) < fixed or not head.startswith(_IDX_MAGIC):
            raise DataError(f"{damaged}: it has no header. {_REMEDY}")
        _, version, code, sequences = _IDX_HEADER.unpack_from(head)
        if version != 1 or code not in _IDX_TYPES:
            raise DataError(
                f"{index.path} has version {version} and type code {code}. Only version 1 with "
                "integer tokens can be read. Tokenise the text again, as such."
            )
        self._first, bounds = fixed, 0
        if index.size != fixed + 12 * sequences:  # Unlike fairseq, Megatron lists documents too.
            self._first, bounds = fixed + 8, int.from_bytes(head[fixed:], "little")
        size = self._first + 12 * sequences + 8 * bounds
        if index.size not in (size, size + sequences):  # Some add a byte a sequence.
            raise DataError(
                f"{damaged}: its header needs {size} bytes, and it has {index.size}. {_REMEDY}"
            )
        self.file, self._sequences, self.dtype = index, sequences, np.dtype(_IDX_TYPES[code])
        # Where a writer ended no document, each sequence is one.
        self._listed, self.documents = bounds > 1, bounds - 1 if bounds > 1 else sequences

    def read_starts(self, data: File, starts: np.ndarray) -> None:
        """Fills `starts` with each document's first token in `data`, then the number of tokens.

        A document may be several sequences, such as its sentences.
        """
        index, count, size = self.file, self._sequences, self.dtype.itemsize
        head = self._first
        if self._listed:  # Each document's first sequence, for now.
            index.read_into(head + 12 * count, starts)
        else:
            starts[:] = np.arange(count + 1)
        damaged = DataError(f"{index.path} is damaged: its parts contradict each other. {_REMEDY}")
        if starts[0] != 0 or starts[-1] != count or (starts[1:] < starts[:-1]).any():
            raise damaged
        chunks = range(0, count, _IDX_CHUNK)
        cuts, total = starts.searchsorted([*chunks, count]).tolist(), 0
        for number, first in enumerate(chunks):
            here = min(_IDX_CHUNK, count - first)
            lengths = np.frombuffer(index.read(head + 4 * first, 4 * here), "<i4")
            pointers = np.frombuffer(index.read(head + 4 * count + 8 * first, 8 * here), "<i8")
            firsts = np.cumsum(lengths, dtype=np.int64) - lengths + total
            if lengths.min() < 0 or not np.array_equal(firsts * size, pointers):
                raise damaged
            own = slice(*cuts[number : number + 2])
            starts[own], total = firsts[starts[own] - first], int(firsts[-1] + lengths[-1])
        starts[cuts[-1] :] = total
        if total * size != data.size:
            cause = "is cut short" if data.size < total * size else "has been added to"
            raise DataError(
                f"{data.path} {cause}, or {index.name} is the index of another file: that lists "
                f"{total * size} bytes of tokens, and there are {data.size}. Restore the pair."
            )


class _TokenFile(NamedTuple):
    """A file's tokens start at byte `offset`. A Megatron file has an `idx`."""

    file: File
    dtype: np.dtype
    offset: int = 0
    idx: _MegatronIndex | None = None

    @property
    def bare(self) -> bool:
        """Whether nothing but the user says what its type is."""
        return not (self.offset or self.idx)

    @property
    def size(self) -> int:
        return (self.file.size - self.offset) // self.dtype.itemsize


class TokenFiles(Source):
    """The files lie side by side in memory as one Ragged, with an unused row after each."""

    def __init__(self, parts: list[_TokenFile], eos: int | None) -> None:
        self._files, self._dtype = [part.file for part in parts], parts[0].dtype
        name, guess = describe(self._files), sum(_about_documents(part, eos) for part in parts)
        key, build = lambda: _tables_key(parts, eos), lambda: _tables(parts, eos)
        index = mapped_index(guess, key, "documents1", f"indexing {name}", build)
        self._firsts, self._offsets, self._lengths = (
            index.arrays[table] for table in ("firsts", "offsets", "lengths")
        )
        if index.facts["warning"]:
            warn(index.facts["warning"])
        count = len(self._lengths)
        size = sum(part.size for part in parts) * self._dtype.itemsize // count
        schema = {"tokens": Column((None,), self._dtype)}
        super().__init__(name, schema, count, Access(How.COMPUTED, max(1, size)))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_table"}

    @functools.cached_property
    def _table(self) -> Ragged:
        return Ragged(mapping.side_by_side(self._files).view(self._dtype), self._offsets)

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        numbers = self._firsts.searchsorted(rows, "right") - 1
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            self._files[number].check()
        return {"tokens": Take(self._table, rows + numbers)}

    def reader(self, keys: Keys) -> Reader:
        return contextlib.nullcontext(lambda rows: {"tokens": self.take(rows)["tokens"].values()})

    def fact(self, fact: Fact) -> np.ndarray:
        return self._lengths if fact.name == "lengths" else super().fact(fact)

    def content_key(self) -> str:
        return source_key(self, files_key(self._files), self._offsets)

    def origin(self, row: int) -> str:
        return self._files[self._firsts.searchsorted(row, "right") - 1].path

    def row_in_origin(self, row: int) -> int:
        return int(row - self._firsts[self._firsts.searchsorted(row, "right") - 1])

    @functools.cached_property
    def fingerprint(self) -> str:
        samples = sample_hashes(self._files)
        return fingerprint_of("token files", self._dtype.str, samples, self._offsets)


class RemoteTokenFiles(TokenFiles):
    """Has the order of files that are mapped, but fetches just the tokens that are asked for."""

    @functools.cached_property
    def _places(self) -> np.ndarray:
        return mapping.places(self._files)

    def take(self, rows: np.ndarray) -> dict[str, Take]:
        lengths = self._lengths[rows].astype(np.int64)
        (found,) = self.spans(["tokens"], rows, np.zeros_like(lengths), lengths)["tokens"]
        values = gather_runs(found.values, found.firsts, lengths)
        return {"tokens": Take(Ragged.from_lengths(lengths, values), np.arange(len(rows)))}

    def spans(
        self, keys: Sequence[str], rows: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> SpansByKey:
        numbers, size = self._firsts.searchsorted(rows, "right") - 1, self._dtype.itemsize
        lengths, offsets = self._lengths[rows].astype(np.int64), self._offsets[rows + numbers]
        lows, highs = (offsets + np.minimum(at, lengths) for at in (starts, stops))
        order = np.lexsort((lows, numbers))
        numbers, lows, highs = numbers[order], lows[order], np.maximum.accumulate(highs[order])
        heads = np.ones(len(rows), bool)  # of the requests
        heads[1:] = (lows[1:] > highs[:-1] + _GAP_TOKENS) | (numbers[1:] != numbers[:-1])
        counts, requests = highs[np.roll(heads, -1)] - lows[heads], np.cumsum(heads) - 1
        files = [self._files[number] for number in numbers[heads].tolist()]
        places = (lows[heads] * size - self._places[numbers[heads]]).tolist()
        raw = read_joined(list(zip(files, places, (counts * size).tolist(), strict=True)))
        firsts = np.empty_like(lows)
        firsts[order] = lows + (offsets_of(counts)[:-1] - lows[heads])[requests]
        return {"tokens": [Spans(raw.view(self._dtype), firsts, lengths, np.arange(len(rows)))]}


def _about_documents(part: _TokenFile, eos: int | None) -> int:
    return part.idx.documents if part.idx else 1 if eos is None else part.size // _SHORT_TOKENS


def _tables_key(parts: list[_TokenFile], eos: int | None) -> str:
    files = [part.file for part in parts] + [part.idx.file for part in parts if part.idx]
    outwait_tick(files)
    versions = [[urls.key(file.path), file.size, file.stamp, file.ctime] for file in files]
    return fingerprint_of(versions, [[part.dtype.str, part.offset] for part in parts], repr(eos))


def _tables(parts: list[_TokenFile], eos: int | None) -> Index:
    """Each file's first document, and each document's offset among all files and its length."""
    files = [part.file for part in parts]
    ends, warning = _document_ends([part for part in parts if part.idx is None], eos)
    counts = [part.idx.documents if part.idx else len(ends[part.file]) for part in parts]
    if not 0 < (count := sum(counts)) <= MAX_LISTED_ROWS:
        raise DataError(f"{describe(files)} has {count} documents; from 1 to 2**32 can be read.")
    firsts, places = offsets_of(counts), mapping.places(files).tolist()
    offsets, lengths = np.zeros(count + len(parts), np.int64), np.empty(count, np.uint32)
    for number, part in enumerate(parts):
        own = slice(*firsts[number : number + 2])
        starts = offsets[own.start + number : own.stop + number + 1]
        if part.idx:
            part.idx.read_starts(part.file, starts)
        else:
            starts[1:] = ends[part.file]
        np.subtract(starts[1:], starts[:-1], out=lengths[own], casting="unsafe")
        if lengths[own].sum(dtype=np.int64) != starts[-1] - starts[0]:  # One has 2**32 tokens.
            lengths = lengths.astype(np.int64)
            lengths[own] = np.diff(starts)
        starts += (places[number] + part.offset) // part.dtype.itemsize
    lengths.flags.writeable = False
    return Index({"warning": warning}, {"firsts": firsts, "offsets": offsets, "lengths": lengths})


def _document_ends(parts: list[_TokenFile], eos: int | None) -> tuple[dict[File, np.ndarray], str]:
    """The number of tokens up to each document's end, in flat files, and any warning.

    The last document needs no `eos`.
    """
    if eos is None or not parts:
        return {part.file: np.array([part.size][: part.size], np.int64) for part in parts}, ""
    dtype, by_file = parts[0].dtype, {part.file: part for part in parts}
    eos = integer(f"eos, a token of {dtype},", eos, np.iinfo(dtype).min, np.iinfo(dtype).max)

    def scan(file: File) -> Index:
        part, ends = by_file[file], [np.zeros(0, np.int64)]
        tokens = np.empty(min(_SCAN_TOKENS, part.size), dtype)
        for first in range(0, part.size, _SCAN_TOKENS):
            run = tokens[: part.size - first]
            file.read_into(part.offset + first * dtype.itemsize, run)
            ends.append(np.flatnonzero(run == eos) + first + 1)
        return Index({}, {"ends": np.concatenate(ends)})

    built = indexes([part.file for part in parts], f"tokens1-{dtype.str[1:]}-{eos}", scan)
    found = [index.arrays["ends"].astype(np.int64) for index in built]
    count, total = sum(map(len, found)), sum(part.size for part in parts)
    remedy = "Check both, or pass eos=None to read each file as one document."
    none = f"No token of {parts[0].file.path} is eos={eos} when it is read as {dtype}. {remedy}"
    if not count and total > _LONG_TOKENS:
        raise DataError(none)
    rare = [p for p, ends in zip(parts, found, strict=True) if p.size // _LONG_TOKENS > len(ends)]
    warning = "" if count else none
    if count and rare:
        warning = f"Under a millionth of {rare[0].file.path} is eos={eos} as {dtype}. {remedy}"
    return {
        part.file: ends if ends.max(initial=0) == part.size else np.append(ends, part.size)
        for part, ends in zip(parts, found, strict=True)
    }, warning


def _sibling(file: File, suffix: str) -> File | None:
    stem = os.path.splitext(file.path)[0]
    return next(filter(None, map(_file_at, (stem + suffix, stem + suffix.upper()))), None)


def _file_at(path: str) -> File | None:
    return file_or_none(path) if storage.is_url(path) or os.path.isfile(path) else None


def _completed(path: str) -> str:
    """The .bin, if `path` is only its stem."""
    if path.endswith((".bin", ".idx", ".npy")) and storage.is_url(path):
        return path
    return path + ".bin" if _file_at(path + ".bin") and not storage.exists(path) else path


def _after_llm_c_header(file: File, head: bytes, dtype: np.dtype | None) -> _TokenFile:
    """Scripts that copy this header write other types too, so `dtype` counts if the size fits."""
    count, usual = int.from_bytes(head[8:12], "little"), np.dtype(_LLM_C[head[:4]])
    for chosen in (usual,) if dtype is None else (dtype, usual):
        if file.size == _LLM_C_BYTES + count * chosen.itemsize:
            return _TokenFile(file, chosen, _LLM_C_BYTES)
    raise DataError(
        f"{file.path} is cut short, or its tokens are not {dtype or usual}: its header lists "
        f"{count} of them, and it has {file.size} bytes. Restore it, or correct dtype."
    )


def _with_index(data: File, index: File) -> _TokenFile:
    idx = _MegatronIndex(index)
    return _TokenFile(data, idx.dtype, idx=idx)


def _identify(file: File, dtype: np.dtype | None) -> _TokenFile:
    head = file.head()
    if head.startswith(_IDX_MAGIC):
        if (data := _sibling(file, ".bin")) is None:
            raise MissingDataError(f"{file.path} has no .bin of the same name beside it. Add it.")
        return _with_index(data, file)
    if head.startswith(npy.MAGIC):
        header = npy.read_header(file.open(), file.path)
        if header.dtype.kind == "f" or not header.dtype.isnative or len(header.shape) != 1:
            remedy = "For rows of one length, pass {'tokens': np.load(path, 'r')} to from_arrays."
            raise DataError(
                f"{file.path} holds {header.dtype} {list(header.shape)}, not one run of "
                "little-endian integers. "
                + (remedy if len(header.shape) > 1 else "Save it again with astype('<i4').")
            )
        if header.file_size != file.size:
            raise DataError(
                f"{file.path} is cut short or damaged: it has {file.size} bytes, and its header "
                f"needs {header.file_size}. Restore it."
            )
        return _TokenFile(file, header.dtype, header.offset)
    if head[:4] in _LLM_C:
        return _after_llm_c_header(file, head, dtype)
    index = _sibling(file, ".idx")
    start = index.head() if index else b""
    # Another tool's index is passed over if `dtype` allows, but is never itself read as tokens.
    megatrons = start.startswith(_IDX_MAGIC) or start == bytes(512)
    if index and (dtype is None or megatrons or index == file):
        return _with_index(file, index)
    kind = signatures.kind_of_bytes(head)
    if kind == "gzip":
        raise DataError(f"{file.path} is compressed, and tokens are read in place. Unpack it.")
    if kind not in (None, "empty", "zlib"):  # zlib's two bytes are also a likely token.
        raise signatures.unreadable(file, "is not a file of tokens")
    if dtype is None:
        raise DataError(
            f"{file.path} has no .idx beside it, and a flat file does not say how wide its tokens "
            "are. Pass dtype, such as 'uint16', or add Megatron's .idx."
        )
    if file.size % dtype.itemsize:
        raise DataError(
            f"{file.path} is cut short, or its tokens are not {dtype}: it has {file.size} bytes. "
            "Restore it, or correct dtype."
        )
    return _TokenFile(file, dtype)


def _token_type(given: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if (dtype := np.dtype(given)).kind in "iu" and dtype.isnative:
            return dtype
    raise ValueError(f"dtype must be a little-endian integer type such as 'uint16', not {given!r}.")


def from_token_file(
    paths: Paths,
    dtype: npt.DTypeLike | None = None,
    eos: int | None = None,
    *,
    storage_options: storage.StorageOptions | None = None,
    download_dir: storage.PathLike | None = None,
    download_limit: int | None = None,
) -> Source:
    """Ragged `tokens`, a document a row, read in place.

    A path is Megatron's .bin, its .idx or their common stem; a .npy; llm.c's .bin; or a flat .bin
    of `dtype`. All but Megatron's are cut after each `eos`, and with none are one document each.
    """
    wanted = None if dtype is None else _token_type(dtype)
    given = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    given = storage.located(given, storage_options, download_dir, download_limit)
    named = [storage.normalise(path, "paths") for path in given]
    remote = any(map(storage.is_url, named))
    files = expand(each(_completed, named, remote), (".bin", ".idx", ".npy"))
    listed = {file.path for file in files}

    def part_of(file: File) -> _TokenFile | None:
        """An index that comes with its .bin is not a second file."""
        data = _sibling(file, ".bin") if file.name.lower().endswith(".idx") else None
        return None if data and data.path in listed else _identify(file, wanted)

    parts = list(filter(None, each(part_of, files, remote)))
    if len(parts) > mapping.MAX_FILES:
        raise DataError(
            f"{describe(files)} pass the limit of {mapping.MAX_FILES} files. Join some."
        )
    for part in parts:
        if part.dtype != (wanted or parts[0].dtype):
            cause = f"dtype is {wanted}" if wanted else f"{parts[0].file.name} has {parts[0].dtype}"
            raise DataError(
                f"{part.file.path} has tokens of {part.dtype}, but {cause}. Drop dtype for such "
                "files, open each type by itself, and join them with towerfeed.concat or mix."
            )
    source = (RemoteTokenFiles if remote else TokenFiles)(parts, eos)
    if eos is not None and all(part.idx for part in parts):
        warn(f"eos is ignored: an .idx says where the documents of {source.name} end. Drop eos.")
    doubts = each(
        lambda p: doubt_of(p.file, p.dtype, p.offset, None if p.idx else eos, p.bare), parts, remote
    )
    if doubt := next(filter(None, doubts), None):
        warn(doubt)
    return source
