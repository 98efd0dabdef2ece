"""Arrow files and streams, whose messages are copied, whole or in part, for pyarrow to decode."""

import json
import os
import random
import threading

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

from benchmarks.server import serving
from tests.contract import plain
from tests.table_files import mixed, right, rows, write_arrow
from towerfeed import DataError, from_arrow
from towerfeed.datasets.tables import arrow, arrow_ipc
from towerfeed.inputs.files.files import File

FORMS = {"stream": pa.ipc.new_stream, "file": pa.ipc.new_file}


@pytest.fixture
def in_parts(monkeypatch):
    """Every batch counts as huge, and nothing is read ahead."""
    monkeypatch.setattr(arrow_ipc, "_WHOLE_BYTES", (0, 0))
    monkeypatch.setattr(arrow, "_PART_BYTES", 500)
    monkeypatch.setattr(arrow, "_AHEAD_BYTES", (0, 0))


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read, read_into = [], File.read, File.read_into
    monkeypatch.setattr(File, "read", lambda *given: sizes.append(len(x := read(*given))) or x)

    def counted(file, offset, target):
        sizes.append(0 if file.is_remote else len(target))  # A remote one calls `read`.
        read_into(file, offset, target)

    monkeypatch.setattr(File, "read_into", counted)
    return sizes


def all_kinds(count):
    """A table of every layout, and its columns with -1, False or "?" for nulls."""
    words = [None if n % 7 == 3 else f"é{n}" * (n % 9) for n in range(count)]
    lists = [None if n % 5 == 2 else words[n : n + n % 4] for n in range(count)]
    view, coded = pa.string_view(), pa.dictionary(pa.int16(), pa.string())
    texts = {"view": view, "large": pa.large_string(), "binary": pa.binary(), "coded": coded}
    nests = {"views": pa.list_(view), "codes": pa.large_list(coded)}
    nests["spans"] = pa.list_view(pa.string())
    columns = {name: pa.array(words, kind) for name, kind in texts.items()}
    columns |= {name: pa.array(lists, kind) for name, kind in nests.items()}
    tensors = np.arange(count * 6, dtype="f4").reshape(count, 2, 3)
    columns["tensor"] = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    columns["in"] = pa.StructArray.from_arrays([columns["coded"], pa.nulls(count)], ["a", "b"])
    columns["map"] = pa.array([[("k", n)] * (n % 3) for n in range(count)], pa.map_("utf8", "i8"))
    words = ["?" if word is None else word for word in words]
    lists = [["?"] if row is None else words[n : n + n % 4] for n, row in enumerate(lists)]
    expected = dict.fromkeys([*texts, "in/a"], words) | dict.fromkeys(nests, lists)
    expected["in/b"] = ["?"] * count
    fill = dict.fromkeys(expected, "?")
    expected |= {"tensor": tensors.tolist(), "map/key": [["k"] * (n % 3) for n in range(count)]}
    expected["map/value"] = [[n] * (n % 3) for n in range(count)]
    plain_ones = mixed(count).to_pydict()
    table = pa.table(columns | {name: mixed(count)[name] for name in plain_ones})
    return table, fill, right(expected | plain_ones)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("compression", [None, "lz4"])
@pytest.mark.parametrize("form", FORMS)
def test_any_rows_and_columns_of_huge_batches_are_right(
    tmp_path, monkeypatch, in_parts, form, compression, mapped
):
    if mapped:
        monkeypatch.setattr(arrow_ipc, "_MAPPED_BYTES", 0)
    table, fill, expected = all_kinds(150)
    path = write_arrow(tmp_path / "a", table, 70, FORMS[form], compression=compression)
    source, rng = from_arrow(path, fill=fill), random.Random(0)
    assert rows(source) == expected
    for _ in range(15):
        with source.open(names := rng.sample(list(expected), 4)) as read:
            for first in rng.sample(range(140), 3):
                wanted = sorted(rng.sample(range(first, first + 10), rng.randint(1, 10)))
                found = read(np.array(wanted))
                for name in names:
                    assert plain(found[name]) == [expected[name][row] for row in wanted]


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_of_a_huge_batch_only_what_is_needed_is_read(tmp_path, in_parts, bytes_read, form, remote):
    rng = np.random.default_rng(0)
    table = pa.table({"photo": [rng.bytes(10_000 + n) for n in range(8)], "label": range(8)})
    path = write_arrow(tmp_path / "a.arrow", table, 8, FORMS[form])
    with serving(tmp_path) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrow, "_PART_BYTES", 2**15)
        source = from_arrow(server.url + "/a.arrow" if remote else path)
        assert sum(bytes_read) < 20_000  # Indexing skips the photos.
        bytes_read.clear()
        assert source.read([5])["photo"][0] == table["photo"][5].as_py()
        assert 10_000 < sum(bytes_read) < 15_000
        bytes_read.clear()
        with source.open(["label"]) as read:
            assert read(np.arange(8))["label"].tolist() == list(range(8))
        assert sum(bytes_read) < 5000


@pytest.mark.parametrize("change", ["none", "deltas", "one of two", "file"])
def test_a_large_dictionary_is_not_read_for_every_batch(tmp_path, monkeypatch, bytes_read, change):
    monkeypatch.setattr(arrow, "_AHEAD_BYTES", (0, 0))
    users = pa.array([f"user {n:0200}" for n in range(1000)])

    def part(n):
        known = users[: 25 * n + 25] if change == "deltas" else users
        days = [f"day {n if change == 'one of two' else 0}"]
        coded = pa.DictionaryArray.from_arrays
        return pa.table({"user": coded([25 * n, 0], known), "day": coded([0, 0], days)})

    table, new = pa.concat_tables(map(part, range(40))), FORMS.get(change, pa.ipc.new_stream)
    options = {"emit_dictionary_deltas": change == "deltas"}
    paths = [write_arrow(tmp_path / name, table, 2, new, **options) for name in "ab"]
    source, expected = from_arrow(paths), right(table)
    for row in random.Random(0).sample(range(160), 160):
        found = source.read([row])
        assert [found[name][0] for name in expected] == [x[row % 80] for x in expected.values()]
    assert sum(bytes_read) < 5 * sum(path.stat().st_size for path in paths)


def test_items_that_no_list_refers_to_do_no_harm(tmp_path, in_parts):
    words = [f"word {n}" for n in range(9)]
    path = write_arrow(tmp_path / "a", pa.table({"a": [words[:2], words[2:]], "b": [0, 1]}))
    offsets = (np.array([0, 2, last], "i4").tobytes() for last in (9, 5))
    path.write_bytes(path.read_bytes().replace(*offsets))
    expected = right(pa.ipc.open_stream(path).read_all().select(["a"]))
    assert rows(from_arrow(path, ["a"])) == expected == right({"a": [words[:2], words[2:5]]})


def test_deltas_reach_arrow_in_few_steps(tmp_path, monkeypatch):
    words, steps = pa.array([f"{n:0100}" for n in range(2000)]), []
    parts = (pa.DictionaryArray.from_arrays([n - 1], words[:n]) for n in range(10, 2001, 10))
    table, add = pa.table({"a": pa.chunked_array(parts)}), arrow_ipc.IpcReader._add_dictionaries

    def counted(reader, *given):
        steps.append((first := add(reader, *given)) < reader._top)
        return first

    monkeypatch.setattr(arrow_ipc.IpcReader, "_add_dictionaries", counted)
    path = write_arrow(tmp_path / "a", table, emit_dictionary_deltas=True)
    assert rows(from_arrow(path)) == right(table)
    assert len(steps) == 400 and sum(steps) < 40


def test_a_dictionary_is_checked_again_when_it_is_replaced(tmp_path):
    parts = [pa.table({"a": pa.array(words).dictionary_encode()}) for words in (["ab"], ["cd"])]
    path = write_arrow(tmp_path / "a", pa.concat_tables(parts))
    path.write_bytes(path.read_bytes().replace(b"cd\0\0", b"c\xff\0\0"))
    with pytest.raises(DataError, match=r"damaged.*UTF8"):
        from_arrow(path)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_is_cut_in_the_middle_of_a_read_raises(tmp_path, monkeypatch, form):
    path = write_arrow(tmp_path / "a", pa.table({"x": np.arange(10**5)}), 50_000, FORMS[form])
    source, rows_of = from_arrow(path), arrow_ipc.IpcReader.rows

    def then_cut(*given):
        batch = rows_of(*given)
        os.truncate(path, 0)
        return batch

    monkeypatch.setattr(arrow_ipc.IpcReader, "rows", then_cut)
    assert source.read(np.arange(50_000))["x"].sum() == sum(range(50_000))
    with pytest.raises(DataError, match="changed"):
        source.read([50_000])


def test_threads_that_share_a_source_get_their_own_rows(tmp_path):
    source, found = from_arrow(write_arrow(tmp_path / "a", mixed(200))), {}

    def read(seed):
        wanted = random.Random(seed).sample(range(200), 100)
        found[seed] = [source.read([row])["id"].item() for row in wanted] == wanted

    threads = [threading.Thread(target=read, args=[seed]) for seed in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert found == dict.fromkeys(range(4), True)


@pytest.mark.parametrize("form", FORMS)
def test_no_changed_byte_ends_the_process(tmp_path, in_parts, form):
    table, fill, _ = all_kinds(6)
    content, rng = write_arrow(tmp_path / "a", table, 6, FORMS[form]).read_bytes(), random.Random(0)
    refused = 0
    for place in rng.sample(range(len(content)), 60):
        path = tmp_path / str(place)
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x90]) + content[place + 1 :])
        try:
            rows(from_arrow(path, fill=fill))
        except ValueError:
            refused += 1
    assert refused > 10


def test_a_negative_length_inside_a_huge_batch_is_refused(tmp_path, in_parts):
    table = pa.table({"a": [[{"b": 1}] * 77]})
    content, length = write_arrow(tmp_path / "a", table).read_bytes(), (77).to_bytes(8, "little")
    place = content.rindex(length + bytes(8)) + 7
    (tmp_path / "a").write_bytes(content[:place] + b"\x80" + content[place + 1 :])
    with pytest.raises(DataError, match=r"damaged.*negative"):
        from_arrow(tmp_path / "a")


def test_a_stream_that_was_never_written_to_its_end_is_refused(tmp_path):
    content = write_arrow(tmp_path / "a", pa.table({"x": range(100)}), 50).read_bytes()
    for kept in (len(content) // 4, len(content) - 100):
        (path := tmp_path / str(kept)).write_bytes(content[:kept].ljust(len(content), b"\0"))
        with pytest.raises(DataError, match=r"is damaged from byte .* It ends in zeros"):
            from_arrow(path)


@pytest.mark.filterwarnings("ignore")
def test_feathers_first_version_is_named_with_the_way_out(tmp_path):
    pyarrow.feather.write_feather(pa.table({"x": [1]}), path := tmp_path / "a.feather", version=1)
    with pytest.raises(DataError, match=r"version 1.*pyarrow.feather.read_table"):
        from_arrow(path)
    assert rows(from_arrow(pyarrow.feather.read_table(path))) == {"x": [1]}


def test_a_folder_with_a_table_of_indices_names_its_data_files(tmp_path):
    path = write_arrow(tmp_path / "dataset.arrow", pa.table({"x": [1]}))
    listed = {"_data_files": "dataset.arrow", "_indices_data_files": "indices.arrow"}
    state = {key: [{"filename": name}] for key, name in listed.items()}
    (tmp_path / "state.json").write_text(json.dumps(state))
    with pytest.raises(DataError, match=rf"table of indices.*\['{path}'\]"):
        from_arrow(tmp_path)
    assert rows(from_arrow([path])) == {"x": [1]}


def test_of_a_huge_compressed_batch_arrow_reads_just_the_fields(tmp_path, in_parts, bytes_read):
    table = pa.table({"photo": [random.Random(0).randbytes(10**5)] * 3, "label": [4, 5, 6]})
    source = from_arrow(write_arrow(tmp_path / "a", table, 3, FORMS["file"], compression="lz4"))
    bytes_read.clear()
    with source.open(["label"]) as read:
        assert read(np.array([0, 2]))["label"].tolist() == [4, 6]
    assert sum(bytes_read) < 5000
