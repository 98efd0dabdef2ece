"""The tables of many documents, which are built once and mapped."""

import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.contract import check_source, plain
from tests.datasets.text.test_token_file import write_megatron
from tests.inputs.sources.packings import arrays, corpus, filled, laid_out
from tests.memory import peak_below
from tests.support import everything, flip_bit
from towerfeed import Feed, from_token_file, pack
from towerfeed.datasets.text import token_file
from towerfeed.inputs.caching.entries import entries
from towerfeed.inputs.files import index_cache, mapped_index
from towerfeed.inputs.sources.packing import layout

LENGTHS = [(n * n) % 13 for n in range(50)]
DOCUMENTS = corpus(LENGTHS, np.uint16)
FIXTURE = Path(__file__).parents[2] / "fixtures/packing_1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(mapped_index, "LEAST_ROWS", 0)
    return tmp_path / "cache/index"


def right_rows(length, whole=False, seed=0):
    (rows,) = laid_out(LENGTHS, length, [50], 1, whole, seed)
    return filled(rows, DOCUMENTS, length)


def forbid_building(monkeypatch):
    for module, name in ((layout, "_run_starts"), (token_file, "_tables")):
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("A table was built again."))


def test_stored_tables_give_the_rows_and_state_of_those_in_memory(tmp_path, folder, monkeypatch):
    path = write_megatron(tmp_path / "a", [[d] for d in DOCUMENTS])
    cases = [(16, False, 0), (16, True, 0), (16, False, 1), (16, False, None), (17, False, 0)]

    def packs():
        return [pack(from_token_file(path), n, whole, True, seed) for n, whole, seed in cases]

    with monkeypatch.context() as patch:
        patch.setattr(mapped_index, "LEAST_ROWS", 51)
        held = packs()
    assert not folder.exists()
    packs()
    assert {e.name: len(e.files) for e in entries(str(folder.parent))} == {
        "documents1": 1,
        "packing1": len(cases),
    }
    forbid_building(monkeypatch)
    for packed, other, case in zip(packs(), held, cases, strict=True):
        np.testing.assert_equal(everything(packed), right_rows(*case))
        assert packed.stream_fingerprint == other.stream_fingerprint
        assert packed.content_key() == other.content_key()
    check_source(packed, right_rows(17))


def test_tables_that_an_earlier_version_stored_are_used(folder, monkeypatch):
    shutil.copytree(FIXTURE, folder)
    forbid_building(monkeypatch)
    for whole in (False, True):
        packed = pack(arrays(tokens=DOCUMENTS), 16, whole, targets=True)
        np.testing.assert_equal(everything(packed), right_rows(16, whole))


def test_those_that_start_together_build_once(folder, monkeypatch):
    calls, build = [], layout._run_starts
    monkeypatch.setattr(layout, "_run_starts", lambda *a: calls.append(a) or build(*a))
    with ThreadPoolExecutor(4) as pool:
        sizes = set(pool.map(lambda _: len(pack(arrays(tokens=DOCUMENTS), 16)), range(4)))
    assert len(calls) == 1 and sizes == {len(right_rows(16)["tokens"])}


@pytest.mark.parametrize("harm", [lambda p: flip_bit(p, 300), lambda p: p.write_bytes(b"")])
def test_damaged_tables_are_built_again(tmp_path, folder, harm):
    path = write_megatron(tmp_path / "a", [[d] for d in DOCUMENTS])
    pack(from_token_file(path), 16)
    stored = {table: table.read_bytes() for table in folder.iterdir()}
    for table in stored:
        harm(table)
    packed = pack(from_token_file(path), 16, targets=True)
    np.testing.assert_equal(everything(packed), right_rows(16))
    assert len(stored) == 2 and stored == {table: table.read_bytes() for table in folder.iterdir()}


def test_another_index_of_the_same_size_and_another_eos_are_noticed(tmp_path, folder):
    for documents in ([[1], [2, 3]], [[1, 2], [3]]):
        path = write_megatron(tmp_path / "a", [[d] for d in documents])
        assert plain(everything(from_token_file(path))["tokens"]) == documents
    np.uint16([1, 2, 3]).tofile(flat := tmp_path / "flat.bin")
    for eos, right in ((1, [[1], [2, 3]]), (2, [[1, 2], [3]]), (None, [[1, 2, 3]])):
        assert plain(everything(from_token_file(flat, "uint16", eos))["tokens"]) == right
    for _ in range(2):
        with pytest.warns(UserWarning, match="No token .* is eos=9"):
            from_token_file(flat, "uint16", 9)
    with index_cache.beside_data() as written:
        from_token_file(flat, "uint16", 1)
    assert len(written) == 1


def test_a_folder_that_cannot_be_written_costs_a_warning(folder):
    folder.parent.write_bytes(b"")
    with pytest.warns(UserWarning, match="cannot be kept .* TOWERFEED_CACHE"):
        packed = pack(arrays(tokens=DOCUMENTS), 16, targets=True)
    np.testing.assert_equal(everything(packed), right_rows(16))


def test_a_full_disk_costs_a_warning_and_leaves_nothing(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(UserWarning, match="cannot be kept"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            packed = pack(arrays(tokens=DOCUMENTS), 16, targets=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_equal(everything(packed), right_rows(16))
    assert not list(folder.iterdir())


def test_tables_that_are_removed_in_use_keep_working(tmp_path, folder):
    path = write_megatron(tmp_path / "a", [[d] for d in DOCUMENTS])
    packed = pack(from_token_file(path), 16, targets=True)
    for entry in entries(str(folder.parent)):
        entry.remove()
    assert not list(folder.glob("*"))
    np.testing.assert_equal(everything(packed), right_rows(16))


@pytest.mark.filterwarnings("ignore:.*huge.bin")
def test_a_document_of_more_than_2_to_the_32_tokens_keeps_its_length(tmp_path):
    with open(path := tmp_path / "huge.bin", "wb") as file:
        file.seek(2**32)
        file.write(b"12345")
    packed = pack(from_token_file(path, "uint8"), 8)
    assert len(packed) == 2**29 + 1


@pytest.mark.parametrize("cached", [False, True])
def test_a_second_opening_holds_no_number_for_each_document(tmp_path, monkeypatch, cached):
    def first_step():
        source = from_token_file(tmp_path / "a.bin", "uint16", 0)
        feed = Feed(pack(source.cache() if cached else source, 64), 4, seed=1)
        return feed.state(0), feed.explain(0)

    monkeypatch.setenv("TOWERFEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(mapped_index, "LEAST_ROWS", 2**10)
    monkeypatch.setenv("TOWERFEED_THREADS", "1")  # Other processes would lack these patches.
    for sampling in ("doubt_of", "files_key"):  # Their samples have a fixed size, of some MB.
        monkeypatch.setattr(token_file, sampling, lambda *_: "")
    np.tile(np.uint16([5, 6, 0]), count := 400_000).tofile(tmp_path / "a.bin")
    first = first_step()
    with peak_below(3 * count):
        assert first_step() == first
