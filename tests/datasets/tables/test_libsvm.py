import bz2
import lzma

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import towerfeed
from tests.builders import TEXT_FORMS, save
from tests.memory import peak_below
from tests.support import assert_same, real_rows
from tests.tensors import take_towers, to_numpy
from towerfeed import DataError

CLEAN = b"1 qid:7 1:0.5 3:-2e1\n-1 qid:7\n+2.5 qid:8 4:1 2:3\n"
RIGHT = {
    "features": [[0.5, 0, -20, 0], [0, 0, 0, 0], [0, 3, 0, 1]],
    "label": [1, -1, 2.5],
    "qid": [7, 7, 8],
    "index": [0, 1, 2],
    "mask": [1, 1, 1],
}


def fed(path, *arguments, batch_size=64, **options):
    source = towerfeed.from_libsvm(path, *arguments, **options)
    return real_rows(take_towers(towerfeed.Feed(source, batch_size, 2, evaluate=True)))


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, form):
    assert_same(fed(save(tmp_path / "a.txt", TEXT_FORMS[form](CLEAN)), 4), RIGHT)


@pytest.mark.parametrize("pack", [bz2.compress, lzma.compress], ids=["bzip2", "xz"])
def test_compression_is_known_by_content_and_its_damage_is_named(tmp_path, pack):
    path = tmp_path / "a.txt"
    assert_same(fed(save(path, pack(CLEAN[:9]) + pack(CLEAN[9:])), 4), RIGHT)
    assert_same(fed(save(path, pack(CLEAN[:9]) + bytes(8) + pack(CLEAN[9:]) + bytes(4)), 4), RIGHT)
    whole = pack(CLEAN * 50)
    damaged = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (40, 0)]
    for broken in (whole[:-9], damaged[0], whole + damaged[0], whole + damaged[1]):
        with pytest.raises(DataError, match=f"{path} is (damaged or )?cut short"):
            towerfeed.from_libsvm(save(path, broken), 4)


@pytest.mark.parametrize(
    ("label", "dtype"),
    [
        *(
            (x, np.float64)
            for x in ("20240101", "-16777217", "2.0240101e7", "1e-50", str(2**53 - 1))
        ),
        *((x, np.float32) for x in ("20240100", "16777216", "0.1", "0.1234567890123", "1e30")),
    ],
)
def test_labels_are_float32_unless_one_would_change(tmp_path, label, dtype):
    paths = [save(tmp_path / "a", b"0.3 1:1\n"), save(tmp_path / "b", f"{label} 1:1".encode())]
    np.testing.assert_array_equal(fed(paths, 1)["label"], dtype([0.3, float(label)]), strict=True)


@pytest.mark.parametrize(
    "name",
    ["agaricus.txt.train", "agaricus.txt.test", "heart_scale", "svmlight_classification.txt"],
)
def test_real_files_equal_scikit_learns_reading(shared, name):
    x, y = load_svmlight_file(shared / "libsvm" / name, dtype=np.float32, zero_based=False)
    found = fed(shared / "libsvm" / name, x.shape[1], batch_size=1000)
    np.testing.assert_array_equal(found["features"], x.toarray())
    np.testing.assert_array_equal(found["label"], y)


def test_a_real_multilabel_file_equals_scikit_learns_reading(shared):
    path = shared / "libsvm/svmlight_multilabel.txt"
    x, y = load_svmlight_file(path, dtype=np.float32, multilabel=True, zero_based=False)
    found = fed(path, x.shape[1], multilabel=True)
    np.testing.assert_array_equal(found["features"], x.toarray())
    assert [tuple(np.flatnonzero(row)) for row in found["label"]] == y


def test_a_real_file_that_repeats_an_index_names_the_line(shared):
    with pytest.raises(DataError, match=r"qid\.txt, line \d+: index \d+ is repeated"):
        towerfeed.from_libsvm(shared / "libsvm/tfranking_train_qid.txt", 136)


@given(st.integers(1, 40), st.sampled_from([0, 0.02, 0.5]), st.booleans(), st.booleans())
def test_what_scikit_learn_writes_is_read_back(tmp_path, count, density, zero_based, multilabel):
    rng = np.random.default_rng(count)
    x = scipy.sparse.random(count, 9, density, "csr", np.float32, rng).toarray()
    y = rng.integers(0, 2, (count, 3) if multilabel else count)
    y[~x.any(1)] = 1  # A row with no label and no value would be a blank line.
    dump_svmlight_file(x, y, str(tmp_path / "a"), zero_based=zero_based, multilabel=multilabel)
    found = fed([tmp_path / "a"] * 2, 9, zero_based, multilabel, num_labels=3, batch_size=16)
    np.testing.assert_array_equal(found["features"], np.concatenate([x, x]))
    np.testing.assert_array_equal(found["label"], np.concatenate([y, y]))


def test_a_huge_batch_is_right_and_stays_so_when_later_ones_are_read(tmp_path):
    text = "".join(f"0 {row % 5 + 1}:{row}\n" if row % 3 else "0\n" for row in range(1000))
    source = towerfeed.from_libsvm(save(tmp_path / "a", text.encode()), 5)
    steps = iter(towerfeed.Feed(source, 200_000, seed=1).dataset())
    first, *_ = [next(steps) for _ in range(6)]
    rows = first["index"].numpy()
    right = np.eye(5)[rows % 5] * np.where(rows % 3, rows, 0)[:, None]
    np.testing.assert_array_equal(to_numpy(first["features"]), right)


def test_a_width_that_no_memory_could_hold_costs_nothing(tmp_path):
    path = save(tmp_path / "a", b"1 1:2 1000000000000:3\n0\n")
    fed(save(tmp_path / "narrow", CLEAN), 4)  # What a process does only once is not counted.
    with peak_below(10**7):
        towers = next(
            towerfeed.Feed(towerfeed.from_libsvm(path, 10**12), 2, 2, evaluate=True).towers()
        )
    assert [t["features"].indices.numpy().tolist() for t in towers] == [
        [[0, 0], [0, 10**12 - 1]],
        [],
    ]
    assert [t["features"].dense_shape.numpy().tolist() for t in towers] == [[1, 10**12]] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 0:1", "index 0 is below 1.*zero_based=True"),
        ("1 5:1", "index 5 is past the last feature, 4"),
        (f"1 {2**53 + 1}:1", f"index {2**53 + 1} is past the last feature"),
        (f"1 {2**64 + 1}:1", str(2**64 + 1)),
        ("1 2:1 1:1 2:1", "index 2 is repeated"),
        ("1 2:0,5", "out of place"),
        ("1 2:", "out of place"),
        ("1 2:1.2.3", "1.2.3"),
        ("1 2:1e40", "too large for float32"),
        ("1e40 2:1", "too large for float32"),
        (f"{2**53 + 1} 2:1", "more digits than float64 holds"),
        ("1,2 2:1", "multilabel=True"),
        ("2:1", "no label"),
        ("label features", "'label' is out of place"),
        ("1 qid:1 2:1", "some rows have a qid"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    path = save(tmp_path / "a.txt", f"1 1:1\n\n# note\n{line}\n1 1:1\n".encode())
    with pytest.raises(DataError, match=f"{path}, line 4: .*{cause}"):
        towerfeed.from_libsvm(path, 4)


@pytest.mark.parametrize("last", [b"", b"1 2:", b"1 2:5", b"1 2:5 # a note"])
def test_a_file_that_was_never_written_to_its_end_is_refused(tmp_path, last):
    with pytest.raises(DataError, match="line 2: zeros follow"):
        towerfeed.from_libsvm(save(tmp_path / "a", b"1 1:1\n" + last + bytes(100)), 4)


def test_a_label_past_the_limit_is_not_sent_to_num_labels(tmp_path):
    path = save(tmp_path / "a", b"7 1:1\n99999999 1:1\n")
    with pytest.raises(DataError, match=r"line 1: a label is 5 or more\. Raise num_labels"):
        towerfeed.from_libsvm(path, 4, multilabel=True, num_labels=5)
    with pytest.raises(DataError, match=r"line 2: .* Number them from 0"):
        towerfeed.from_libsvm(path, 4, multilabel=True)
