import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.contract import check_source, joined_ranks, rows_of
from tests.reference import order
from tests.support import everything
from towerfeed import DataError, Feed, Part, pack
from towerfeed.inputs.sources.packing import pack as packing


def documents(lengths, dtype=np.int32):
    """Tokens count from 1 over all documents, so each says where it belongs."""
    return np.split(np.arange(1, sum(lengths) + 1).astype(dtype), np.cumsum(lengths)[:-1])


def source_of(lengths, dtype=np.int32):
    docs = documents(lengths, dtype)
    return towerfeed.from_arrays({"tokens": towerfeed.Ragged.from_rows(docs)})


def plain_rows(rows, length):
    """From a list of rows, each a list of (document, first token, stop)."""
    columns = {"tokens": [], "segment_ids": [], "positions": [], "targets": []}
    for row in rows:
        cells = [
            (doc[at], number, at - first, doc[at + 1] if at + 1 < len(doc) else -100)
            for number, (doc, first, stop) in enumerate(row, 1)
            for at in range(first, stop)
        ]
        cells += [(0, 0, 0, -100)] * (length - len(cells))
        for column, values in zip(columns.values(), zip(*cells, strict=True), strict=True):
            column.append([int(value) for value in values])
    return columns


def end_to_end(docs, length):
    rows, room = [], 0
    for doc in docs:
        first = 0
        while first < len(doc):
            if not room:
                rows, room = [*rows, []], length
            stop = min(len(doc), first + room)
            rows[-1].append((doc, first, stop))
            room, first = room - (stop - first), stop
    return rows


def best_fit_rows(lengths, length):
    rooms = []
    for size in sorted(filter(None, lengths), reverse=True):
        room = min((room for room in rooms if room >= size), default=None)
        rooms.remove(room) if room else None
        rooms.append((room or length) - size)
    return len(rooms)


def listed(source):
    return {name: values.tolist() for name, values in everything(source).items()}


@given(
    st.lists(st.integers(0, 70), min_size=1, max_size=15).filter(any),
    st.integers(1, 40),
    st.sampled_from([None, 0, 5]),
    st.sampled_from([np.uint16, np.int32, np.uint32, np.int64]),
)
def test_rows_equal_a_plain_loop(lengths, length, seed, dtype):
    docs = documents(lengths, dtype)
    if seed is not None:
        key = order.hash64(order.key(seed, "pack"), 0)
        docs = [docs[n] for n in order.permutation(key, 0, len(docs))]
    packed = pack(source_of(lengths, dtype), length, targets=True, seed=seed)
    right = plain_rows(end_to_end(docs, length), length)
    assert listed(packed) == right
    stream = rows_of(Feed(packed, 4, seed=1), 3)
    for name, rows in right.items():
        assert stream[name] == [rows[row] for row in stream["index"]]


def test_the_two_small_examples():
    assert len(pack(source_of(range(10, 20)), 7)) == 21
    for whole in (False, True):
        row = listed(pack(source_of([3, 2]), 6, whole, seed=None))
        assert row["segment_ids"] == [[1, 1, 1, 2, 2, 0]]
        assert row["positions"] == [[0, 1, 2, 0, 1, 0]]


@given(st.lists(st.integers(0, 150), min_size=1, max_size=60).filter(any), st.integers(150, 300))
def test_whole_cuts_nothing_fills_as_best_fit_does_and_packs_columns_alike(lengths, length):
    docs = documents(lengths)
    columns = {"tokens": docs, "minus": [-d for d in docs], "words": [d.astype("S") for d in docs]}
    columns = {name: towerfeed.Ragged.from_rows(rows) for name, rows in columns.items()}
    rows = everything(pack(towerfeed.from_arrays(columns | {"id": lengths}), length, True, True))
    assert len(rows["tokens"]) == best_fit_rows(lengths, length) and "id" not in rows
    found = [
        tokens[ids == n].tolist()
        for tokens, ids in zip(rows["tokens"], rows["segment_ids"], strict=True)
        for n in range(1, ids.max() + 1)
    ]
    assert sorted(found) == [doc.tolist() for doc in docs if len(doc)]
    np.testing.assert_array_equal(rows["minus"], -rows["tokens"])
    np.testing.assert_array_equal(
        rows["words"], np.where(rows["tokens"], rows["tokens"].astype("S"), b"")
    )
    assert (rows["targets"] != -100).sum() == sum(lengths) - len(found)


LENGTHS = [(7 * n) % 11 for n in range(60)]


def chunk_documents(chunk):
    return ({"tokens": doc} for doc in documents(LENGTHS)[5 * chunk :][:5])


@pytest.mark.parametrize("whole", [False, True])
def test_units_are_packed_in_runs_that_are_read_apart(monkeypatch, whole):
    monkeypatch.setattr(packing, "_RUN_ROWS", {whole: 4})
    packed = pack(towerfeed.from_generator(chunk_documents, range(12), 5), 10, whole, targets=True)
    rows, units = everything(packed), packed.access.units
    runs = [np.sort(run[run > 0]) for run in np.split(rows["tokens"], units[1:-1])]
    assert len(runs) > 4 and np.concatenate(runs).tolist() == list(range(1, sum(LENGTHS) + 1))
    assert (np.diff(rows["tokens"][rows["tokens"] > 0]) < 0).any()
    check_source(packed, rows)


def test_corpora_of_two_types_mix_at_exact_ratios_and_resume_on_other_ranks():
    parts = [pack(source_of([9, 30, 4], t), 8, targets=True) for t in (np.uint16, np.int64)]
    mixture = towerfeed.mix([Part(parts[0], 3), Part(parts[1], 1)])
    feed = Feed(mixture, 8, seed=1)
    stream, right = joined_ranks(feed, 2, 6), listed(parts[0])
    assert np.bincount(stream["part"][:8]).tolist() == [6, 2]
    assert stream["targets"] == [right["targets"][row] for row in stream["index"]]
    resumed = Feed(mixture, 16).restore(feed.state(2))
    assert joined_ranks(resumed, 8, 2)["tokens"] == stream["tokens"][16:]
    last = list(feed.for_evaluation(mixture))[-1]
    assert (last["mask"] == 0).sum() == 4 and (last["targets"][4:] == -100).all()
    with pytest.raises(ValueError, match="fingerprint"):
        Feed(pack(source_of([9, 30, 4]), 8, seed=1), 2).restore(
            Feed(pack(source_of([9, 30, 4]), 8), 2, seed=1).state(1)
        )


def test_documents_of_one_length_and_the_highest_uint16_token_are_right():
    rows = listed(
        pack(towerfeed.from_arrays({"ids": np.full((2, 2), 65535, "u2")}), 3, targets=True)
    )
    assert rows["ids"] == [[65535] * 3, [65535, 0, 0]]
    assert rows["targets"] == [[65535, -100, 65535], [-100] * 3]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": [[1], [1] * 9]}, {"whole": True}, "Row 1 of arrays has 9 tokens"),
        ({"a": [[1], [1, 2]], "b": [[1], []]}, {}, "Row 1 .* 2 'a' but 0 'b'"),
        ({"a": [[1], []], "b": [[1], []]}, {"targets": True}, "targets='ids'"),
        ({"a": [[1], []], "positions": [[1], []]}, {}, "own 'positions'"),
        ({"text": ["a", "bc"]}, {}, "Tokenise text"),
    ],
)
def test_what_cannot_be_packed_is_named(columns, options, message):
    with pytest.raises(ValueError, match=message):
        pack(towerfeed.from_arrays(columns), 8, **options)


def test_a_document_whose_length_changes_is_named():
    lengths = [3, 1, 4]
    source = towerfeed.from_generator(lambda _: ({"t": [1] * n} for n in lengths), [0], 3)
    packed, lengths[1] = pack(source, 8, seed=None), 2
    with pytest.raises(DataError, match="Row 1 of a generator is no longer as long"):
        packed.read([0])
