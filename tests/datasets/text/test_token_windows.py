import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import towerfeed
from tests.builders import TEXT_FORMS, save
from tests.support import assert_same, everything, real_rows
from tests.tensors import take
from towerfeed import DataError

CLASSES = ["O", "COMMA", "PERIOD", "QUESTION"]
VECTORS = {"a": [1, 2], "#": [3, 4], "né\xa0e": [5, 6], "7": [7, -0.5]}
GLOVE = "".join(f"{word} {x} {y}\n" for word, (x, y) in VECTORS.items()).encode()
DOCUMENTS = [[("a", "O"), ("#", "COMMA"), ("rare", "O")], [("7", "O"), ("né\xa0e", "PERIOD")]]


def text(documents):
    return "\n".join("".join(f"{w}\t{label}\n" for w, label in d) for d in documents).encode()


def windows(documents, vectors, context):
    zeros, features = np.zeros(len(next(iter(vectors.values())))), []
    for document in documents:
        rows = [zeros] * context + [vectors.get(w, zeros) for w, _ in document] + [zeros] * context
        features += [np.concatenate(rows[i : i + 2 * context + 1]) for i in range(len(document))]
    labels = [CLASSES.index(label) for document in documents for _, label in document]
    return {"features": np.float32(features), "label": labels}


TOKEN = st.tuples(st.sampled_from([*VECTORS, "rare", ""]), st.sampled_from(CLASSES))


@given(
    st.lists(st.lists(TOKEN, min_size=1), min_size=1), st.integers(0, 4), st.sampled_from([1, 300])
)
def test_windows_equal_a_plain_loop(tmp_path, documents, context, copies):
    documents = documents * copies
    source = towerfeed.from_tokens(save(tmp_path / "t", text(documents)), VECTORS, CLASSES, context)
    found = real_rows(take(towerfeed.Feed(source, 1024, evaluate=True)))
    right = windows(documents, VECTORS, context)
    assert_same({key: found[key] for key in right}, right)


@pytest.mark.parametrize("header", [b"", b"4 2\n"], ids=["glove", "word2vec"])
@pytest.mark.parametrize("form", TEXT_FORMS)
def test_files_as_people_save_them_give_the_clean_windows(tmp_path, form, header):
    tokens = save(tmp_path / "t", TEXT_FORMS[form](text(DOCUMENTS)))
    vectors = save(tmp_path / "v", TEXT_FORMS[form](header + GLOVE))
    source = towerfeed.from_tokens(tokens, vectors, CLASSES)
    assert_same(everything(source), windows(DOCUMENTS, VECTORS, 3))
    assert source.unknown_share == pytest.approx(1 / 5)


@pytest.mark.parametrize(("name", "header"), [("test_glove.txt", 0), ("word2vec_pre_kv_c", 1)])
def test_real_talks_and_vectors(shared, caplog, name, header):
    lines = (shared / "vectors" / name).read_text().splitlines()[header:]
    vectors = {word: np.float64(numbers) for word, *numbers in map(str.split, lines)}
    talk = [
        line.split("\t") for line in (shared / "tokens/iwslt_test2011").read_text().splitlines()
    ]
    source = towerfeed.from_tokens(
        shared / "tokens/iwslt_test2011", shared / "vectors" / name, CLASSES
    )
    assert_same(everything(source), windows([talk], vectors, 3))
    assert f"{np.mean([w not in vectors for w, _ in talk]):.1%} of the 12626 tokens" in caplog.text


def test_the_empty_tokens_of_a_real_file_are_rows(shared):
    source = towerfeed.from_tokens(shared / "tokens/iwslt_dev2012", VECTORS, CLASSES, 0)
    assert np.bincount(everything(source)["label"]).tolist() == [252922, 22451, 18910, 1517]


@pytest.mark.parametrize(
    ("tokens", "vectors", "message"),
    [
        (b"a\tO\nb\tCOLON\n", GLOVE, r"/t, line 2: 'b\\tCOLON' is not a token, a tab and one of"),
        (b"a\tO\nb\n", GLOVE, "/t, line 2"),
        (b"a\tNN\tO\n", GLOVE, "/t, line 1"),
        (b"\n\n", GLOVE, "/t has no tokens"),
        ("é\tO\n".encode("latin1"), GLOVE, "/t is not UTF-8"),
        (b"a\tO\n", GLOVE + b"b 1\n", "/v, line 5: it ends in 1 numbers, not 2"),
        (b"a\tO\n", GLOVE + b"b 1 2 3\n", "/v, line 5: it ends in 3 numbers, not 2"),
        (b"a\tO\n", GLOVE + b"b 1 nan\n", "/v, line 5: a number is not finite"),
        (b"a\tO\n", GLOVE + "café 1 2\n".encode("latin1"), "/v, line 5: it is not UTF-8"),
        (b"a\tO\n", GLOVE + "über 1 2\n".encode("latin1"), "/v, line 5: it is not UTF-8"),
        (b"a\tO\n", GLOVE.decode().encode("utf-16"), "/v, line 1: it is not UTF-8"),
        (b"a\tO\n", b"1 2\na " + np.float32([1, 2]).tobytes(), "/v, line 2: .* binary form"),
        (b"a\tO\n", b"5 2\n" + GLOVE, "/v holds 4 vectors, but its first line says 5"),
    ],
)
def test_a_bad_file_is_named(tmp_path, tokens, vectors, message):
    with pytest.raises(DataError, match=message):
        towerfeed.from_tokens(save(tmp_path / "t", tokens), save(tmp_path / "v", vectors), CLASSES)


def test_decomposed_accents_and_labels_in_another_case_change_nothing(tmp_path):
    path = save(tmp_path / "t", text(DOCUMENTS).lower().replace("é".encode(), "e\u0301".encode()))
    source = towerfeed.from_tokens(path, VECTORS, CLASSES)
    assert_same(everything(source), windows(DOCUMENTS, VECTORS, 3))
    with pytest.raises(DataError, match="line 2"):
        towerfeed.from_tokens(path, VECTORS, ["o", "Comma", "COMMA", "period"])


def test_a_file_far_longer_than_one_read_keeps_its_documents_and_line_numbers(tmp_path):
    path = save(tmp_path / "t", text(DOCUMENTS * 20_000))
    source = towerfeed.from_tokens(path, VECTORS, CLASSES)
    assert_same(everything(source), windows(DOCUMENTS * 20_000, VECTORS, 3))
    with pytest.raises(DataError, match="line 140000: 'oops'"):
        towerfeed.from_tokens(save(path, path.read_bytes() + b"oops"), VECTORS, CLASSES)


@pytest.mark.parametrize("order", [1, -1])
def test_spellings_that_compose_alike_each_keep_their_own_vector(tmp_path, order):
    words = ["\u212b", "\xc5", "A\u030a", "\u2126", "\u03a9", "\uf900", "\u8c48"]
    vectors = {word: [n, 1] for n, word in list(enumerate(words))[::order]}
    glove = "".join(f"{word} {x} {y}\n" for word, (x, y) in vectors.items()).encode()
    tokens = save(tmp_path / "t", text([[(word, "O") for word in words]]))
    for given_as in (vectors, save(tmp_path / "v", glove)):
        found = everything(towerfeed.from_tokens(tokens, given_as, CLASSES, 0))
        assert found["features"][:, 0].tolist() == list(range(7))


@pytest.mark.parametrize(
    ("word", "lost"), [("café", 1), ("語" * 33, 1), ("語" * 33, 2), ("x" * 97 + "語", 2), ("🙂", 1)]
)
def test_a_word_cut_inside_a_character_costs_only_that_word(tmp_path, word, lost):
    vectors = save(tmp_path / "v", b"5 2\n" + word.encode()[:-lost] + b" 8 9 \n" + GLOVE)
    documents = [*DOCUMENTS, [(word, "O"), (word[:-1], "O")]]
    with pytest.warns(UserWarning, match="/v has 1 words that are cut .* line 2"):
        source = towerfeed.from_tokens(save(tmp_path / "t", text(documents)), vectors, CLASSES)
    assert_same(everything(source), windows(documents, VECTORS, 3))


@pytest.mark.parametrize("cut", ["tokens", "vectors"])
def test_a_file_that_was_never_written_to_its_end_is_refused(tmp_path, cut):
    texts = {"tokens": b"a\tO\n# more", "vectors": b"a 2e38 2e38\n# more"}
    paths = [
        save(tmp_path / name, text + bytes(99 * (name == cut))) for name, text in texts.items()
    ]
    with pytest.raises(DataError, match=f"{cut}, line 2: zeros follow"):
        towerfeed.from_tokens(*paths, ["O"])
