import gzip
import os
import re
import struct
import warnings

import numpy as np
import pytest

import towerfeed
from tests.builders import save
from tests.contract import check_source, plain, rows_of
from tests.memory import peak_below
from towerfeed import DataError, Feed, from_token_file, pack
from towerfeed.datasets.text import token_file

DOCUMENTS = [[5, 65535, 0], [0], [9] * 40 + [0], [7, 8]]


def write_megatron(stem, documents, dtype="<u2"):
    """Each document is a list of sentences."""
    sentences = [np.array(sentence, dtype) for document in documents for sentence in document]
    pointers = np.cumsum([0, *(s.nbytes for s in sentences)])[:-1]
    bounds = np.cumsum([0, *map(len, documents)])
    code = {"<u2": 8, "<i4": 4, "<u4": 9, "<u8": 10}[dtype]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sentences), len(bounds))
    parts = np.array(list(map(len, sentences)), "<i4"), pointers.astype("<i8"), bounds.astype("<i8")
    save(stem.with_suffix(".idx"), head + b"".join(part.tobytes() for part in parts))
    return save(stem.with_suffix(".bin"), b"".join(s.tobytes() for s in sentences))


def tokens(source):
    return plain(source.read(np.arange(len(source)))["tokens"])


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<u4", "<u8"])
def test_megatron_documents_join_their_sentences_whatever_names_the_pair(
    tmp_path, dtype, monkeypatch
):
    monkeypatch.setattr(token_file, "_IDX_CHUNK", 2)
    write_megatron(tmp_path / "a", [[[1, 2], [3]], [], [[]], [[65535], [], [4, 5]], []], dtype)
    right = [[1, 2, 3], [], [], [65535, 4, 5], []]
    for path in ("a", "a.bin", "a.idx", ".", "a.*"):
        assert tokens(from_token_file(tmp_path / path)) == right
    write_megatron(tmp_path / "b", [[document] for document in DOCUMENTS], dtype)
    source = from_token_file(tmp_path)
    check_source(source, {"tokens": right + DOCUMENTS})
    assert [source.origin(row) for row in (4, 5)] == [str(tmp_path / n) for n in ("a.bin", "b.bin")]


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_flat_files_are_cut_after_each_eos_and_the_last_needs_none(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(token_file, "_SCAN_TOKENS", 3)
    flat = np.concatenate(DOCUMENTS).astype(dtype)
    save(tmp_path / "a.bin", flat.tobytes())
    save(tmp_path / "b.bin", b"")
    np.save(tmp_path / "c.npy", flat[:-2])
    save(
        tmp_path / "d.bin",
        struct.pack("<3i", 20240520, 1, len(flat)).ljust(1024, b"\0") + flat.tobytes(),
    )
    check_source(
        from_token_file(tmp_path, dtype, 0), {"tokens": DOCUMENTS + DOCUMENTS[:3] + DOCUMENTS}
    )
    assert tokens(from_token_file(tmp_path / "c.npy")) == [flat[:-2].tolist()]
    assert len(from_token_file(tmp_path / "a.bin", dtype, 9)) == 41


def test_the_real_corpus_gives_every_token_once_an_epoch(shared):
    source = from_token_file(shared / "shards/megatron")
    documents = source.read(np.arange(1000))["tokens"]
    assert len(source) == 1000 and documents.lengths[:4].tolist() == [1411, 918, 1046, 1136]
    assert documents[0][:4].tolist() == [32, 2153, 4994, 802] and documents[0][-1] == 4999
    stored = np.fromfile(next((shared / "shards/megatron").glob("*.bin")), "<u2")
    packed = pack(source, 2048)
    epoch = next(Feed(packed, len(packed), seed=1).numpy(3))
    real = epoch["tokens"][epoch["segment_ids"] > 0]
    assert len(real) == 1_361_845 and len(packed) == 665
    np.testing.assert_array_equal(np.sort(real), np.sort(stored))


def test_files_of_two_types_join_through_concat(tmp_path):
    paths = [write_megatron(tmp_path / t[1:], [[[1, 2]], [[3]]], t) for t in ("<u2", "<i4")]
    with pytest.raises(DataError, match=r"i4\.bin has tokens of int32, but u2\.bin has uint16"):
        from_token_file(paths)
    packed = pack(towerfeed.concat([from_token_file(path) for path in paths]), 6, seed=None)
    assert rows_of(Feed(packed, 1, evaluate=True))["tokens"] == [[1, 2, 3, 1, 2, 3]]


def test_packing_joined_files_copies_only_the_wanted_part_of_a_document(tmp_path):
    runs = [np.arange(2**21).astype(dtype) for dtype in ("u2", "i4")]
    files = [from_token_file(save(tmp_path / r.dtype.name, r.tobytes()), r.dtype) for r in runs]
    packed = pack(towerfeed.subset(towerfeed.concat(files), [1, 0]), 5, targets=True, seed=None)
    packed.read([0, len(packed) - 1])
    with peak_below(2**20):
        rows = packed.read([2**21 // 5 + 1, 2**21 // 5])
    assert rows["tokens"].tolist() == [[3, 4, 5, 6, 7], [2**21 - 2, 2**21 - 1, 0, 1, 2]]
    assert rows["targets"].tolist() == [[4, 5, 6, 7, 8], [2**21 - 1, -100, 1, 2, 3]]


@pytest.mark.parametrize(
    ("head", "dtype", "other"), [((20240520, 1), "u2", "u4"), ((20240801, 7), "u4", "u2")]
)
def test_llm_cs_header_gives_the_type_and_the_count(tmp_path, head, dtype, other):
    content = struct.pack("<3i", *head, 4).ljust(1024, b"\0") + np.arange(4, dtype=dtype).tobytes()
    path = save(tmp_path / "a.bin", content)
    assert tokens(from_token_file(path)) == tokens(from_token_file(path, dtype)) == [[0, 1, 2, 3]]
    with pytest.raises(DataError, match=f"has tokens of {np.dtype(dtype)}, but dtype"):
        from_token_file(path, other)
    with pytest.raises(DataError, match=r"b\.bin is cut short"):
        from_token_file(save(tmp_path / "b.bin", content[:-4]), dtype)


def test_a_damaged_pair_is_named(tmp_path):
    data = write_megatron(tmp_path / "a", [[document] for document in DOCUMENTS])
    index = data.with_suffix(".idx")
    other = write_megatron(tmp_path / "b", [[[1]]]).with_suffix(".idx").read_bytes()
    for path, content, message in (
        (data, data.read_bytes()[:-2], r"a\.bin is cut short"),
        (index, other, r"a\.idx is the index of another file"),
        (index, index.read_bytes()[:-1], r"a\.idx is cut short"),
        (index, b"TNTIDX\0\0" * 9, "not a Megatron index"),
    ):
        whole = path.read_bytes()
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            from_token_file(data)
        path.write_bytes(whole)


def test_no_flipped_bit_of_an_index_loses_or_repeats_a_token(tmp_path):
    data = write_megatron(tmp_path / "a", [[document] for document in DOCUMENTS])
    whole, refused = data.with_suffix(".idx").read_bytes(), 0
    for at in range(len(whole)):
        for bit in (1, 128):
            data.with_suffix(".idx").write_bytes(
                whole[:at] + bytes([whole[at] ^ bit]) + whole[at + 1 :]
            )
            try:
                assert (
                    np.concatenate(tokens(from_token_file(data))).tolist()
                    == np.concatenate(DOCUMENTS).tolist()
                )
            except DataError:
                refused += 1
    assert refused >= 2 * len(whole) - 3  # A document's bound may move by one sentence.


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"\1\0", {}, "has no .idx .* Pass dtype"),
        (b"\1\0\2", {"dtype": "uint16"}, "cut short, or its tokens are not uint16"),
        (b"\1\0", {"dtype": "uint16", "eos": 70000}, "eos, a token of uint16"),
        (b"\1\0", {"dtype": "float32"}, "integer type"),
        (b"\1\0", {"dtype": "u16"}, "such as 'uint16'"),
        (b"\1\0" * 2**21, {"dtype": "uint16", "eos": 2}, "No token .* is eos=2"),
        (gzip.compress(b"\1\0"), {"dtype": "uint8"}, "Unpack it"),
        (b"", {"dtype": "uint16"}, "0 documents"),
    ],
    ids=range(8),
)
def test_a_flat_file_that_cannot_be_read_is_named(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        from_token_file(save(tmp_path / "a.bin", content), **options)


def test_a_file_that_is_cut_under_an_open_source_raises(tmp_path):
    path = save(tmp_path / "a.bin", b"\1\0" * 10**5)
    packed = pack(from_token_file(path, "uint16"), 8)
    assert packed.read([9999])["tokens"].tolist() == [[1] * 8]
    os.truncate(path, 10)
    with pytest.raises(DataError, match=r"a\.bin has changed"):
        packed.read([9999])


@pytest.mark.parametrize("dtype", ["<u2", "<u4", "<u8"])
@pytest.mark.parametrize("writer", ["fairseq", "one that ends no document"])
def test_without_a_list_of_documents_each_sequence_is_one(tmp_path, dtype, writer):
    data = write_megatron(tmp_path / "a", [[document] for document in DOCUMENTS], dtype)
    index = data.with_suffix(".idx").read_bytes()
    head, sequences = index[:26], index[34 : 34 + 12 * len(DOCUMENTS)]
    parts = [sequences] if writer == "fairseq" else [struct.pack("<Q", 1), sequences, bytes(8)]
    save(data.with_suffix(".idx"), b"".join([head, *parts]))
    source = from_token_file(data)
    assert tokens(source) == DOCUMENTS
    packed = rows_of(Feed(pack(source, 47, targets=True, seed=None), 1, evaluate=True))
    assert packed["tokens"] == [np.concatenate(DOCUMENTS).tolist()]


def corpus(seed, vocabulary, count=5000):
    """Ids as uneven as a language's, in documents that end in the last id."""
    rng = np.random.default_rng(seed)
    ids = (vocabulary ** rng.random(count)).astype(np.int64) - 1
    ids[rng.integers(0, count, count // 100)] = ids[-1] = vocabulary - 1
    return ids


@pytest.mark.parametrize("vocabulary", [65, 256, 32000, 50257, 262144])
def test_the_right_dtype_and_eos_give_no_warning(tmp_path, vocabulary):
    types = [t for t in ("u1", "u2", "i4", "u4", "i8") if np.iinfo(t).max >= vocabulary - 1]
    for seed in range(30):
        ids = corpus(seed, vocabulary, 200 + seed**3).astype(types[seed % len(types)])
        path = save(tmp_path / f"{seed}.bin", ids[: len(ids) - seed % 3].tobytes())
        with warnings.catch_warnings(action="error"):
            assert len(from_token_file(path, ids.dtype)) == 1
            assert len(from_token_file(path, ids.dtype, vocabulary - 1)) > 1


@pytest.mark.parametrize("eos", [None, 7])
@pytest.mark.parametrize(
    ("stored", "given"),
    [
        *[("uint16", given) for given in ("uint8", "int16", "int32", "uint32", "int64")],
        *[("uint32", given) for given in ("uint8", "uint16", "int64")],
        *[("uint64", given) for given in ("uint16", "int32")],
    ],
)
def test_a_wrong_dtype_is_pointed_out_with_the_right_one(tmp_path, stored, given, eos):
    path = save(tmp_path / "a.bin", corpus(0, 50257).astype(stored).tobytes())
    with pytest.warns(UserWarning) as heard:
        from_token_file(path, given, eos)
    assert re.search(f"a.bin is read as {given}.*it may be {stored}", str(heard[-1].message))


@pytest.mark.parametrize(
    ("eos", "count", "message"),
    [
        (60000, 5000, "No token of .* is eos=60000"),
        (2, 5000, "ends in its highest token, 50256, and not in eos=2"),
        (65000, 2**21, "Under a millionth of .* is eos=65000"),
    ],
)
def test_a_wrong_eos_is_pointed_out(tmp_path, eos, count, message):
    ids = np.insert(corpus(0, 50257, count), 9, 65000 if count > 5000 else 1).astype("u2")
    with pytest.warns(UserWarning) as heard:
        from_token_file(save(tmp_path / "a.bin", ids.tobytes()), "uint16", eos)
    assert re.search(message, str(heard[0].message))


def test_a_file_that_was_never_written_to_its_end_is_pointed_out(tmp_path):
    ids = corpus(0, 50257).astype("u2")
    ids[2500:] = 0
    np.save(tmp_path / "b.npy", ids)
    megatron = write_megatron(tmp_path / "c", [[ids]] * 50)
    for path in (save(tmp_path / "a.bin", ids.tobytes()), tmp_path / "b.npy", megatron):
        with pytest.warns(UserWarning, match=f"{path} ends in 4096 or more zero bytes"):
            from_token_file(path, "uint16")
    index = megatron.with_suffix(".idx")
    whole = index.read_bytes()
    for kept in (0, 20, 500, len(whole) - 100):
        index.write_bytes(whole[:kept].ljust(len(whole), b"\0"))
        with pytest.raises(DataError, match=r"c\.idx is .*damaged"):
            from_token_file(megatron, "uint16")


def test_another_tools_index_is_never_read_as_tokens(tmp_path):
    data, index = save(tmp_path / "a.bin", b"\1\0"), save(tmp_path / "a.idx", b"TNTIDX\0\0")
    with pytest.raises(DataError, match=r"not a Megatron index.*its \.bin"):
        from_token_file(index, "uint16")
    assert tokens(from_token_file(data, "uint16")) == [[1]]


def test_an_eos_that_an_index_overrules_is_pointed_out(tmp_path):
    path = write_megatron(tmp_path / "a", [[[1, 0, 2]]])
    with pytest.warns(UserWarning, match="eos is ignored"):
        assert tokens(from_token_file(path, eos=0)) == [[1, 0, 2]]
