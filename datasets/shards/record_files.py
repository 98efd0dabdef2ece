"""Indexing files of Example records, and fetching their payloads: plain, gzip or ArrayRecord."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from towerfeed.datasets.shards import array_record
from towerfeed.datasets.shards.example import Key, Survey, Surveyor
from towerfeed.datasets.shards.shards import CHUNK_BYTES, ForwardReader, Wanted
from towerfeed.datasets.shards.spans import Spans
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.threads import check_cancelled
from towerfeed.inputs.files import signatures, tfrecord
from towerfeed.inputs.files.files import File, read_joined, read_ranges
from towerfeed.inputs.files.index_cache import Index
from towerfeed.inputs.files.tfrecord import BadRecord, Payloads

_LAYOUTS = {"gzip": "packed", "zlib": "packed", "arrayrecord": "chunks"}


def _runs(file: File, packed: bool) -> Iterator[Payloads]:
    step = CHUNK_BYTES * (4 if file.is_remote else 1)
    chunks = (file.read(at, min(step, file.size - at)) for at in range(0, file.size, step))
    return tfrecord.runs(tfrecord.inflate(chunks) if packed else chunks)


def _bad(file: File, record: int, cause: str, remedy: str = signatures.REINDEX) -> DataError:
    if not record and "header" in cause:
        cause = "is not a TFRecord file, or its start is damaged"
    else:
        cause = f"cannot be read: record {record} {cause}"
    return signatures.unreadable(file, cause, "tfrecord", "arrayrecord", remedy=remedy)


def _unpacked(file: File) -> Iterator[tuple[int, Payloads]]:
    count = 0
    try:
        for run in _runs(file, True):
            count += len(run.starts)
            yield len(run.starts), run
    except BadRecord as error:
        raise _bad(file, error.record, error.cause) from None
    raise _bad(file, count, "is missing")


def index_records(file: File) -> Index:
    """Reads and checks every record."""
    layout = _LAYOUTS.get(signatures.kind_of_bytes(file.head()) or "", "plain")
    surveyor, digest, sizes = Surveyor(), xxhash.xxh3_64(), [np.zeros(1, np.uint32)]

    def visit(payloads: Payloads) -> None:
        check_cancelled()
        surveyor.add(payloads)
        digest.update(payloads.data[: payloads.starts[-1] + payloads.sizes[-1] + 4 * framed].data)
        sizes.append(payloads.sizes.astype(np.uint32) + tfrecord.OVERHEAD)

    framed = layout != "chunks"
    try:
        if framed:
            for payloads in _runs(file, layout == "packed"):
                visit(payloads)
        else:
            spans = Spans(*array_record.scan(file, lambda records: visit(Payloads.of(records))))
    except BadRecord as error:
        raise _bad(file, error.record, error.cause, signatures.RESTORE) from None
    offsets = np.cumsum(np.concatenate(sizes), dtype=np.int64)
    if layout == "plain":
        spans = Spans(offsets)
    facts = {
        "layout": layout,
        "rows": surveyor.count,
        "bytes": int(offsets[-1]),
        "single": layout == "plain" or (not framed and len(spans.offsets) == len(offsets)),
        "hash": digest.hexdigest(),
        "keys": [[*key, *_listed(survey)] for key, survey in surveyor.surveys.items()],
    }
    return Index(facts, {} if layout == "packed" else spans.arrays())


def _listed(survey: Survey) -> list[Any]:
    return [list(survey.kinds.items()), *dataclasses.astuple(survey)[1:]]


def surveys_in(index: Index) -> dict[Key, Survey]:
    listed = index.facts["keys"]
    return {Key(name, group): Survey(dict(kinds), *rest) for name, group, kinds, *rest in listed}


class RecordFetcher:
    """One thread's access to payloads. It keeps its place in the last gzip file that it read."""

    def __init__(self, files: Sequence[File], indexes: Sequence[Index]) -> None:
        self._files, self._indexes, self._cursor = files, indexes, ForwardReader()

    def layout(self, wanted: Wanted) -> str:
        return self._indexes[wanted.shard].facts["layout"]

    def fetch(self, wanted: list[Wanted]) -> Iterator[Payloads]:
        """The payloads of shards of one layout, in one or more runs."""
        layout = self.layout(wanted[0])
        if layout == "packed":
            for shard, rows in wanted:
                found = self._cursor.pick(shard, rows, _unpacked(self._files[shard]))
                yield from (run.pick(places) for run, places in found)
            return
        covers = [Spans.of(self._indexes[shard]).cover(rows) for shard, rows in wanted]
        files = [self._files[shard] for shard, _ in wanted]
        ranges = [[(f, *r) for r in cover[0]] for f, cover in zip(files, covers, strict=True)]
        if layout == "plain":
            yield self._plain(wanted, ranges, [held for _, held in covers])
        else:
            yield Payloads.of(self._chunked(wanted, ranges))

    def _plain(self, wanted: list[Wanted], ranges: list[Any], held: list[np.ndarray]) -> Payloads:
        data = read_joined([part for parts in ranges for part in parts])
        count = sum(map(len, held))
        try:
            payloads, used, _ = tfrecord.split(data, count)
            if used != len(data) or len(payloads.starts) != count:
                raise BadRecord(min(len(payloads.starts), count - 1), "is not where it was indexed")
        except BadRecord as error:
            shards = np.repeat([shard for shard, _ in wanted], list(map(len, held)))
            file, row = self._files[shards[error.record]], np.concatenate(held)[error.record]
            raise _bad(file, row, error.cause) from None
        if count == sum(len(rows) for _, rows in wanted):
            return payloads
        before = np.cumsum([0, *map(len, held)])
        parts = zip(wanted, held, before, strict=False)
        return payloads.pick(np.concatenate([at + h.searchsorted(w.rows) for w, h, at in parts]))

    def _chunked(self, wanted: list[Wanted], ranges: list[Any]) -> list[bytes]:
        remote = [part for parts in ranges for part in parts if part[0].is_remote]
        fetched, records = iter(read_ranges(remote)), []
        for (shard, rows), parts in zip(wanted, ranges, strict=True):
            file, footer = self._files[shard], self._indexes[shard].arrays["offsets"].item(-1)
            if file.is_remote:
                chunks = [(offset, next(fetched)) for _, offset, _ in parts]
                records += array_record.read_fetched(file, rows.tolist(), chunks, footer)
            else:
                records += array_record.read(file, rows.tolist())
        return records
