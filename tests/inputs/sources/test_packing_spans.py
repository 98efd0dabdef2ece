"""Packing from caches and records, which give only the spans that a row needs."""

import dataclasses
import os
import pickle

import numpy as np
import pytest

import towerfeed
from tests.contract import check_source, joined_ranks, plain, rows_of
from tests.inputs.sources.packings import arrays, corpus, filled, laid_out
from tests.memory import peak_below
from tests.reference import order
from tests.support import everything, flip_bit
from towerfeed import DataError, Feed, Ragged, pack
from towerfeed.inputs.caching import mapped, piece_file
from towerfeed.inputs.caching.cache import cache
from towerfeed.inputs.caching.entries import entries
from towerfeed.inputs.caching.job import Conversion
from towerfeed.inputs.columns.schema import Column
from towerfeed.inputs.files import mapping
from towerfeed.inputs.files.files import File
from towerfeed.inputs.records import known
from towerfeed.inputs.records.record_table import IndexedTable
from towerfeed.inputs.sources.packing import pack as packing

LENGTHS = [(n * n) % 23 for n in range(200)]
DOCUMENTS = corpus(LENGTHS)


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    """Text of odd lengths leaves the tokens at any alignment."""
    columns = {"text": ["x" * (n % 7) for n in range(200)], "tokens": Ragged.from_rows(DOCUMENTS)}
    return towerfeed.from_arrays(columns).cache(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def short_runs(monkeypatch):
    monkeypatch.setattr(packing, "_CACHED_RUN_ROWS", {False: 6, True: 6})
    monkeypatch.setattr(packing, "_RUN_ROWS", {False: 4, True: 4})


def derived(cached, how):
    """A source, its documents, and whether it is packed as a cache is."""
    kept = np.flatnonzero(np.arange(200) % 5)
    if how == "subset":
        return towerfeed.subset(cached, kept), [DOCUMENTS[n] for n in kept], True
    if how == "select":
        return cached.select({"ids": "tokens"}).select({"tokens": "ids"}), DOCUMENTS, True
    if how == "concat":
        more = corpus([9, 0, 17], np.uint16, 60_000)
        parts = [cached.select("tokens"), arrays(tokens=more), cached.select("tokens")]
        return towerfeed.concat(parts), DOCUMENTS + more + DOCUMENTS, True
    if how == "map":
        source = cached.map(lambda row: {"tokens": row["tokens"] + 1}, keys="tokens")
        return source, [tokens + 1 for tokens in DOCUMENTS], False
    return cached, DOCUMENTS, True


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("how", ["itself", "subset", "select", "concat", "map"])
def test_a_caches_rows_are_those_of_the_docs(cached, short_runs, how, whole):
    source, documents, scattered = derived(cached, how)
    lengths, units = list(map(len, documents)), np.diff(source.access.units)
    for seed, length in ((None, 22), (4, 23 if whole else 5), (3, 61)):
        runs = laid_out(lengths, length, units, 6 if scattered else 4, whole, seed, scattered)
        packed = pack(source, length, whole, targets=True, seed=seed)
        right = filled([row for run in runs for row in run], documents, length)
        np.testing.assert_equal(everything(packed), right)
        assert np.diff(packed.access.units).tolist() == [len(run) for run in runs if run]
    if (how, whole) in (("itself", True), ("concat", False)):
        check_source(packed, right)


@pytest.mark.parametrize("lanes", [None, 4, 12])
@pytest.mark.parametrize("window", [3, 40, 10**6])
def test_a_feed_has_the_order_of_lanes_over_the_runs(cached, short_runs, lanes, window):
    packed = pack(cached, 16)
    size, units = window * packed.row_bytes, np.diff(packed.access.units)
    epochs = [
        order.lane_epoch_rows(7, e, units, packed.row_bytes, lanes or 1, size) for e in range(4)
    ]
    steps = 4 * len(packed) // 12
    positions = np.concatenate([order.step_positions(t, 12, lanes or 1) for t in range(steps)])
    feed = Feed(packed, 12, seed=7, lanes=lanes, shuffle_bytes=size)
    assert joined_ranks(feed, 2, steps)["index"] == np.concatenate(epochs)[positions].tolist()


@pytest.mark.filterwarnings("ignore:.*lanes")
@pytest.mark.parametrize("lanes", [None, 4])
def test_a_part_with_usage_has_the_order_of_one_that_is_read_in_windows(cached, short_runs, lanes):
    def stream(source):
        mixture = towerfeed.mix([towerfeed.Part(source, usage=0.6)])
        feed = Feed(mixture, 8, seed=1, lanes=lanes, shuffle_bytes=30 * source.row_bytes)
        return rows_of(feed, 40)

    direct, windowed = pack(cached, 16), pack(cached, 16)
    windowed.access = dataclasses.replace(windowed.access, mapped=False)
    assert stream(direct) == stream(windowed)


def test_the_recorded_stream(tmp_path):
    lengths = [(n * n) % 97 for n in range(1000)]
    source, found = arrays(tokens=corpus(lengths)).cache(tmp_path), []
    for length, whole in ((4, False), (96, True)):
        feed = Feed(pack(source, length, whole), 4, seed=1, lanes=2)
        batch = next(feed.numpy(1000))
        firsts = batch["tokens"][:, 0].tolist()
        found.append((batch["index"].tolist(), firsts, feed.source.stream_fingerprint[:16]))
    assert found == [
        ([5152, 10508, 8021, 9649], [19396, 20712, 40770, 41775], "edc716314787cd22"),
        ([72, 180, 422, 433], [29144, 14623, 45166, 7753], "b1314900640ab2c5"),
    ]


def test_a_batch_has_documents_from_all_over_the_corpus(tmp_path):
    source = arrays(tokens=[np.full(40, n, np.int32) for n in range(6400)]).cache(tmp_path)
    packed = pack(source, 16)
    feed = Feed(packed, 64, seed=1, shuffle_bytes=3000 * packed.row_bytes)
    assert len(np.unique(next(feed.numpy())["tokens"] // 640)) >= 7


def test_caches_mix_evaluate_and_resume_on_other_ranks(cached, short_runs):
    parts = {"web": cached, "code": towerfeed.subset(cached, np.arange(50, 120))}
    rows = [everything(pack(part, 24, targets=True))["targets"].tolist() for part in parts.values()]
    mixture = pack(towerfeed.mix(parts, {"web": 3, "code": 1}), 24, targets=True)
    feed = Feed(mixture, 8, seed=1, lanes=4)
    stream = joined_ranks(feed, 2, 20)
    pairs = list(zip(stream["part"], stream["index"], strict=True))
    assert stream["targets"] == [rows[part][row] for part, row in pairs]
    assert sum(stream["part"]) == 40
    resumed = Feed(pickle.loads(pickle.dumps(mixture)), 8, lanes=4).restore(feed.state(5))
    assert joined_ranks(resumed, 4, 15)["targets"] == stream["targets"][40:]
    seen = rows_of(feed.for_evaluation(mixture))
    real = [row for row, mask in zip(seen["targets"], seen["mask"], strict=True) if mask]
    assert sorted(real) == sorted(rows[0] + rows[1])


def test_packed_caches_can_be_joined_picked_and_grouped(cached, short_runs):
    packed = pack(cached, 16)
    tokens, rows = everything(packed)["tokens"], np.arange(3, len(packed), 2)
    for source, options in (
        (towerfeed.concat([packed, packed]), {"lanes": 2}),
        (towerfeed.subset(packed, rows), {"lanes": 2}),
        (towerfeed.subset(packed, rows[::-1]), {}),
        (packed, {"lanes": 2, "repeats": 2, "group_by": tokens[:, 0]}),
        (packed, {"lanes": 2, "shuffle": False}),
        (packed.select("tokens"), {"weights": np.arange(len(packed))}),
    ):
        stream = joined_ranks(Feed(source, 4, seed=1, **options), 2, 30)
        assert stream["tokens"] == tokens[np.mod(stream["index"], len(packed))].tolist()


def test_columns_of_other_types_and_shapes_are_packed_alike(tmp_path):
    columns = {
        "bytes": [d.astype(np.uint8) for d in DOCUMENTS],
        "tokens": [d.astype(np.uint16) for d in DOCUMENTS],
        "vectors": [d[:, None] * np.float32([1, 2, 3]) for d in DOCUMENTS],
    }
    rows = everything(pack(arrays(**columns).cache(tmp_path), 16))
    assert np.sort(rows["tokens"][rows["tokens"] > 0]).tolist() == list(range(1, sum(LENGTHS) + 1))
    np.testing.assert_array_equal(rows["bytes"], rows["tokens"] % 256)
    np.testing.assert_array_equal(rows["vectors"], rows["tokens"][..., None] * [1, 2, 3])


BOOKS = corpus([30_000 + 999 * n for n in range(12)])


def one_epoch(source, **options):
    """Rows of 500, each checked, since tokens count up within a segment."""
    feed = Feed(pack(source, 500, targets=True), 4, evaluate=True, **options)
    rows = {name: np.array(values) for name, values in rows_of(feed).items()}
    tokens, targets = rows["tokens"], rows["targets"]
    assert np.array_equal(np.sort(tokens[tokens > 0]), np.concatenate(BOOKS))
    followed = (tokens > 0) & ~np.isin(tokens, [book[-1] for book in BOOKS])
    assert np.array_equal(targets, np.where(followed, tokens + 1, -100))


def test_a_caches_units_are_checked_once_and_only_when_they_are_needed(tmp_path, monkeypatch):
    source, sizes, load = arrays(tokens=BOOKS).cache(tmp_path), [], mapping.load
    monkeypatch.setattr(mapping, "load", lambda run: sizes.append(len(run)) or load(run))
    pack(source, 500).read([100])
    assert 0 < sum(sizes) < 4 * 2 * len(BOOKS[-1])
    one_epoch(source, lanes=2)
    assert 1 <= sum(sizes) / (4 * sum(map(len, BOOKS))) < 1.01


def test_a_first_batch_holds_no_window(tmp_path):
    source = arrays(tokens=corpus([20_000] * 100)).cache(tmp_path)
    pack(arrays(tokens=BOOKS).cache(tmp_path), 8).read([0])  # Compiles the kernels.
    with peak_below(2**21):
        Feed(pack(source, 512), 4, seed=1).explain(0)


def test_few_pieces_stay_mapped(cached, monkeypatch):
    right, copy = everything(pack(cached, 8))["tokens"], pickle.loads(pickle.dumps(cached))
    monkeypatch.setattr(mapped, "MAX_MAPPED", 1)
    packed = pack(copy, 8)
    held = [packed.take(np.array([row]))["tokens"] for row in range(len(packed))]
    assert copy._mapped._space.count <= 10 < len(cached.access.units)
    np.testing.assert_array_equal(np.vstack([take.values() for take in held]), right)


@pytest.mark.parametrize("harm", ["flipped", "cut", "deleted"])
def test_a_damaged_piece_is_named_and_then_made_anew(tmp_path, harm):
    source = arrays(tokens=BOOKS).cache(tmp_path)
    packed, path = pack(source, 500), sorted(tmp_path.glob("*/pieces/*"))[5]
    if harm == "flipped":
        flip_bit(path, 100_000)
    else:
        os.truncate(path, 1000) if harm == "cut" else path.unlink()
    with pytest.raises(DataError, match=f"{path.name} is .* again"):
        everything(packed)
    one_epoch(arrays(tokens=BOOKS).cache(tmp_path))


def test_a_mapped_piece_that_is_cut_before_a_unit_is_checked_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(piece_file, "_UNIT_BYTES", 2**14)
    packed = pack(arrays(tokens=corpus([5000] * 128)).cache(tmp_path), 500, seed=None)
    assert packed.read([0])["tokens"][0, 0] == 1
    os.truncate(path := min(tmp_path.glob("*/pieces/*")), 1000)
    if mapping.load(np.frombuffer(packed.made_from[0]._mapped._space.bytes, "u1", 1, 30_000)):
        pytest.skip("This system cannot tell without ending the process.")
    with pytest.raises(DataError, match=f"{path.name} is cut short"):
        packed.read([15])


def test_removing_or_making_again_a_cache_in_use_never_harms_what_is_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(piece_file, "_UNIT_BYTES", 2**14)
    documents = corpus([5000] * 128)
    packed = pack(arrays(tokens=documents).cache(tmp_path), 500, seed=None)
    right = np.concatenate(documents).reshape(-1, 500)
    packed.read([0])
    for entry in entries(str(tmp_path)):
        entry.remove()
    np.testing.assert_array_equal(packed.read(np.arange(20))["tokens"], right[:20])
    with pytest.raises(DataError, match="piece is missing"):
        packed.read([20])
    arrays(tokens=documents).cache(tmp_path)
    np.testing.assert_array_equal(everything(packed)["tokens"], right)


def test_a_file_that_is_replaced_by_a_shorter_one_is_not_mapped(tmp_path):
    (path := tmp_path / "a").write_bytes(bytes(10**5))
    file = File.at(path)
    path.write_bytes(b"1")
    with pytest.raises(DataError, match="changed"):
        mapping.side_by_side([file])


def test_pieces_of_huge_pages_give_their_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "HUGE_PAGE", 2 * mapping.ALIGNMENT)
    one_epoch(source := arrays(tokens=BOOKS).cache(tmp_path))
    space = source._mapped._space
    assert not ((space.bytes.ctypes.data + space.pieces) % mapping.HUGE_PAGE).any()


def test_from_records_says_that_a_cache_is_none(tmp_path):
    arrays(tokens=BOOKS).cache(tmp_path)
    for folder in (tmp_path, *tmp_path.iterdir()):
        with pytest.raises(FileNotFoundError, match=r"holds a cache.* write_records"):
            towerfeed.from_records(folder)


@pytest.fixture
def records(tmp_path):
    columns = {"title": [f"book {'i' * n}" for n in range(12)], "tokens": Ragged.from_rows(BOOKS)}
    towerfeed.write_records(towerfeed.from_arrays(columns), tmp_path)
    return towerfeed.from_records(tmp_path)


@pytest.mark.parametrize(
    "derive",
    [
        lambda records: records,
        lambda records: records.select({"tokens": "tokens"}),
        lambda records: towerfeed.concat(
            [towerfeed.subset(records, rows) for rows in (range(11, 4, -1), range(5))]
        ),
    ],
)
def test_a_long_record_is_read_whole_once_and_then_in_spans(records, derive, monkeypatch):
    source, wholes, sizes = derive(records), [], []
    pack(source, 500)  # Its lengths are stored.
    checked, read = IndexedTable._checked, known.read_joined
    monkeypatch.setattr(IndexedTable, "_checked", lambda *a: wholes.extend(a[1]) or checked(*a))
    monkeypatch.setattr(known, "read_joined", lambda r: sizes.extend(n for *_, n in r) or read(r))
    one_epoch(source)
    assert sorted(wholes) == list(range(12))
    assert 0.8 < sum(sizes) / (4 * sum(map(len, BOOKS))) < 1.01


def test_records_at_a_url_and_after_a_pickle_give_the_same_rows(records, tmp_path):
    one_epoch(towerfeed.from_records(f"file://{tmp_path}"))
    one_epoch(records)
    one_epoch(pickle.loads(pickle.dumps(records)), lanes=2)


def test_a_record_that_changes_after_its_check_is_checked_again(records, tmp_path):
    packed, path = pack(records, 500, seed=None), min(tmp_path.glob("*.tfrecord*"))
    assert packed.read([0])["tokens"][0, 0] == 1
    os.utime(path, ns=(1, 1))
    assert packed.read([1])["tokens"][0, 0] == 501
    flip_bit(path, 5000)
    with pytest.raises(DataError, match=f"{path.name} is damaged: record 0"):
        packed.read([2])


CHATS = {
    "input_ids": [[1, 2, 3, 4], [5, 6, 7]],
    "labels": [[-100, -100, -100, 4], [-100, -100, 7]],
}


def test_targets_beside_masked_labels_warn_and_both_remedies_work(recwarn):
    source = arrays(**CHATS)
    with pytest.warns(UserWarning, match="targets='labels' to keep .* targets='input_ids'"):
        pack(source, 8, whole=True, targets=True)
    masked, every = (
        everything(pack(source, 8, targets=key, seed=None)) for key in ("labels", "input_ids")
    )
    assert masked["targets"].tolist() == [[-100, -100, 4, -100, -100, 7, -100, -100]]
    assert every["targets"].tolist() == [[2, 3, 4, -100, 6, 7, -100, -100]]
    assert masked["labels"][0, -1] == 0
    pack(arrays(input_ids=CHATS["input_ids"], labels=CHATS["input_ids"]), 8, targets=True)
    assert not recwarn


def test_labels_that_declare_their_padding_get_it_in_rows_and_in_steps(tmp_path):
    schema = {key: Column((None,), np.int64, padding=-100 * (key == "labels")) for key in CHATS}
    chats = cache(arrays(**CHATS), tmp_path, None, Conversion(list(CHATS), schema, unchanged))
    batch = next(Feed(pack(chats, 8, whole=True, seed=None), 2, evaluate=True).numpy())
    assert plain(batch["labels"]) == [[-100, -100, -100, 4, -100, -100, 7, -100], [-100] * 8]
    assert plain(batch["input_ids"]) == [[1, 2, 3, 4, 5, 6, 7, 0], [0] * 8]
    with pytest.warns(UserWarning, match="targets='labels'"):
        pack(chats, 8, targets=True)


def unchanged(batch, *_):
    return piece_file.Converted(batch)
