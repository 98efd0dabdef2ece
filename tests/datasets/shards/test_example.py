"""The native parser against protobuf's own, and the framing against google_crc32c."""

import gzip
import random
import zlib

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from tests.shard_files import SequenceExample, example, framed
from towerfeed.datasets.shards import example as parsing
from towerfeed.datasets.shards.example import Key
from towerfeed.inputs.files import bulk, tfrecord
from towerfeed.inputs.files.tfrecord import BadRecord, Payloads

KINDS = {"bytes_list": 1, "float_list": 2, "int64_list": 3}


def some_values(rng, kind):
    draw = [
        lambda: rng.randbytes(rng.choice([0, 1, 5, 200])),
        lambda: rng.uniform(-9, 9),
        lambda: rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
    ][kind]
    return [draw() for _ in range(rng.choice([0, 1, 1, 2, 20]))]


def some_record(rng):
    names = ["a", "image/a", "image/b", "é", "", "n" * 130]
    features = {
        name: some_values(rng, at % 3) for at, name in enumerate(names) if rng.random() < 0.7
    }
    lists = {
        name: [some_values(rng, at) for _ in range(rng.randrange(4))]
        for at, name in enumerate(["a", "b", "c"])
        if rng.random() < 0.4
    }
    return example(features, lists)


def by_protobuf(record):
    """{key: each step's values}, floats as their bits."""

    def step(feature):
        kind = feature.WhichOneof("kind")
        return comparable(getattr(feature, kind).value, KINDS[kind]) if kind else []

    message = SequenceExample.FromString(record)
    found = {Key(name, False): [step(f)] for name, f in message.context.feature.items()}
    lists = message.feature_lists.feature_list.items()
    return found | {Key(name, True): list(map(step, steps.feature)) for name, steps in lists}


def comparable(values, kind):
    return [repr(float(value)) for value in values] if kind == 2 else list(values)


def by_kernels(records):
    payloads = Payloads.of(records)
    surveyor = parsing.Surveyor()
    surveyor.add(payloads)
    keys = list(surveyor.surveys)
    kinds = [next(iter(survey.kinds), 2) for survey in surveyor.surveys.values()]
    rows = [{} for _ in records]
    columns = parsing.Parser(keys).parse(payloads, kinds)
    for key, kind, found in zip(keys, kinds, columns, strict=True):
        values = iter(comparable(found.values.tolist(), kind))
        counts = iter(found.step_counts if key.is_list else found.counts)
        for row, steps in zip(rows, found.steps, strict=True):
            lengths = [next(counts) for _ in range(steps if key.is_list else 1)]
            row[key] = [[next(values) for _ in range(length)] for length in lengths]
        assert next(values, None) is None
    return rows


def test_random_records_parse_as_protobuf_parses_them():
    rng = random.Random(0)
    records = [some_record(rng) for _ in range(300)]
    records += [one + two for one, two in zip(records[:50], records[50:], strict=False)]  # A merge.
    for record, row in zip(records, by_kernels(records), strict=True):
        assert row == {key: [] if key.is_list else [[]] for key in row} | by_protobuf(record)


def test_values_that_are_not_packed_and_unknown_fields():
    def entry(name, feature):
        body = (
            b"\x12" + bytes([len(feature)]) + feature + b"\x0a\x01" + name
        )  # The name comes last.
        return b"\x0a" + bytes([len(body)]) + body

    entries = entry(b"i", b"\x1a\x08\x08\x05\x0a\x02\x06\x07\x08\x08")
    entries += entry(b"f", b"\x20\x01\x12\x05\x0d\x00\x00\x80\x3f")
    record = b"\x1d1234\x0a" + bytes([len(entries)]) + entries + b"\x2112345678"
    expected = {Key("i", False): [[5, 6, 7, 8]], Key("f", False): [["1.0"]]}
    assert by_kernels([record]) == [expected] == [by_protobuf(record)]


def test_a_damaged_record_is_refused_or_read_as_protobuf_reads_it():
    rng, agreed, refused = random.Random(1), 0, 0
    for _ in range(2500):
        record = bytearray(some_record(rng) or b"\0")
        at = rng.randrange(len(record))
        record[at : at + rng.choice([0, 1, 1, 1, 3])] = rng.randbytes(rng.choice([0, 1, 1]))
        try:
            (row,) = by_kernels([bytes(record)])
        except BadRecord:
            refused += 1
            continue
        try:
            expected = by_protobuf(bytes(record))
        except DecodeError:
            # protobuf alone insists on UTF-8 names and on tags of 32 bits.
            assert any(not key.name.isprintable() for key in row) or record[at] > 127
            continue
        assert row == expected
        agreed += 1
    assert agreed > 500 and refused > 500


def records_in(chunks):
    return [
        run.data[start : start + size].tobytes()
        for run in tfrecord.runs(chunks)
        for start, size in zip(run.starts, run.sizes, strict=True)
    ]


@pytest.mark.parametrize("address", [bulk.crc32c_address(), 0], ids=["library", "bitwise"])
def test_every_cut_and_every_flipped_byte_is_caught(monkeypatch, address):
    monkeypatch.setattr(bulk, "crc32c_address", lambda: address)
    records = [b"abc", b"", bytes(range(41)), b"x" * 8]
    content, ends = framed(records), [0, 19, 35, 92, 116]
    assert content[:19].hex() == "0300000000000000b099490e6162636e57f121"
    for size in (1, 7, 50, 200):
        assert records_in(content[at : at + size] for at in range(0, 116, size)) == records
    for at in range(len(content)):
        flipped = content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        for bad in [flipped] + [content[:at]] * (at not in ends):
            with pytest.raises(BadRecord) as caught:
                records_in([bad[:30], bad[30:]])
            assert caught.value.record == np.searchsorted(ends, at, "right") - 1


def test_packed_streams_are_read_to_their_last_byte():
    records = [bytes([n]) * 500 for n in range(20)]
    joined = gzip.compress(framed(records[:9])) + gzip.compress(framed(records[9:]))
    for content in (joined, zlib.compress(framed(records))):
        for size in (1, 1000):
            chunks = [content[at : at + size] for at in range(0, len(content), size)]
            assert records_in(tfrecord.inflate(chunks, most=300)) == records
        with pytest.raises(BadRecord, match="cut short"):
            records_in(tfrecord.inflate([content[:-1]]))
