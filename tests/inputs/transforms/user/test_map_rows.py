import multiprocessing
import os
import pickle
import time

import numpy as np
import pytest
from PIL import Image

from tests.contract import joined_ranks, plain, rows_of
from tests.inputs.transforms.pictures import feed_of, files, opened, pictures
from tests.inputs.transforms.user import row_functions
from tests.support import python
from towerfeed import DataError, Feed, GeneratorError, Ragged, SparseRows, from_arrays, from_libsvm
from towerfeed import transforms as T

SOURCE = from_arrays({"x": np.arange(20.0), "text": [f"row {i}" for i in range(20)]})


def assert_no_process_is_left():
    deadline = time.monotonic() + 20
    while multiprocessing.active_children():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_threads_and_processes_give_one_stream():
    def feed(size, processes=0):
        return Feed(SOURCE, size, seed=1, recipe=T.MapRows(row_functions.noisy, processes))

    right, apart = rows_of(feed(24), 2), joined_ranks(feed(6), 3, 8)
    assert right == apart and set(right.pop("pid")) == {os.getpid()}
    assert len(set(right["x"])) == 48 and set(map(len, right["tokens"])) == {0, 1, 2, 3}
    sent = rows_of(pickle.loads(pickle.dumps(feed(16, 2))).restore(feed(3).state(0)), 3)
    assert len(set(sent.pop("pid")) - {os.getpid()}) == 2 and sent == right
    assert_no_process_is_left()


@pytest.mark.parametrize("processes", [0, 1])
def test_an_error_names_its_row_and_keeps_its_cause(processes):
    feed = Feed(SOURCE, 20, seed=1, recipe=T.MapRows(row_functions.failing, processes))
    with pytest.raises(GeneratorError, match=r"On row 11 .* raised KeyError") as caught:
        next(feed.numpy())
    assert isinstance(caught.value.__cause__, KeyError)
    assert_no_process_is_left()


def test_a_process_that_dies_is_an_error():
    with pytest.raises(GeneratorError, match="died with exit code 7"):
        next(Feed(SOURCE, 20, seed=1, recipe=T.MapRows(row_functions.dying, 1)).numpy())


def test_a_busy_process_ends_with_its_iterator():
    others = set(multiprocessing.active_children())
    steps = Feed(SOURCE, 10, evaluate=True, recipe=T.MapRows(row_functions.stuck, 1)).numpy()
    next(steps)
    assert set(multiprocessing.active_children()) - others
    del steps
    assert_no_process_is_left()


def test_a_function_under_the_guard_reaches_its_processes(tmp_path):
    (tmp_path / "main.py").write_text(
        "import towerfeed\n"
        "def top(row, rng): return {'x': row['x'] * 2}\n"
        "if __name__ == '__main__':\n"
        "    def inner(row, rng): return row\n"
        "    for fn in (top, inner):\n"
        "        source = towerfeed.from_arrays({'x': [4]})\n"
        "        step = towerfeed.transforms.MapRows(fn, 1)\n"
        "        print(next(towerfeed.Feed(source, 1, seed=1, recipe=step).numpy())['x'])\n"
    )
    out, err = python(tmp_path / "main.py")
    assert out == "[8]\n[4]\n" and not err


def test_evaluation_never_shows_it_padding_and_skips_what_is_for_training():
    seen = []
    recipe = [
        T.MapRows(lambda row, rng: row | {"x": -1.0}, training_only=True),
        T.MapRows(lambda row, rng: seen.append(row["index"]) or row | {"x": row["x"] + 1}),
    ]
    test = Feed(SOURCE, 8, evaluate=True, recipe=recipe)
    seen.clear()
    assert rows_of(test)["x"] == [*range(1, 21), 0, 0, 0, 0] and sorted(seen) == list(range(20))
    assert set(rows_of(Feed(SOURCE, 8, seed=1, recipe=recipe), 1)["x"]) == {0}


def test_every_kind_of_column_passes_through():
    columns = {
        "planes": np.moveaxis(pictures(12, (5, 6)), 3, 1),
        "late": [[1, 2]] * 11 + [[3]],
        "words": [["a", "bc"][: i % 3] for i in range(12)],
        "bytes": [b"x\0" * i for i in range(12)],
        "flag": np.arange(12) % 2 == 0,
    }
    source = from_arrays(columns)
    ours, right = (
        Feed(source, 5, evaluate=True, recipe=r) for r in (T.MapRows(lambda r, _: r), None)
    )
    assert rows_of(ours) == rows_of(right)
    batch = next(ours.numpy())
    assert isinstance(batch["late"], Ragged) and batch["planes"].dtype == np.uint8


def test_a_sparse_row_comes_and_goes_as_sparse_rows(tmp_path):
    (tmp_path / "a.svm").write_text("1 1:2 3:4\n0 2:5\n")
    source = from_libsvm(tmp_path / "a.svm", 4)
    [name] = [name for name, column in source.schema.items() if column.sparse]

    def doubled(row, rng):
        return {name: SparseRows(row[name].starts, row[name].columns, row[name].values * 2)}

    batch = next(Feed(source, 3, evaluate=True, recipe=T.MapRows(doubled)).numpy())
    assert plain(batch[name]) == [{0: 4, 2: 8}, {1: 10}, {}]


def test_a_function_may_change_its_row_and_reuse_its_result():
    stored = np.zeros((20, 3))

    def change(row, rng):
        row["x"] += row["index"]
        return row

    rows = rows_of(Feed(from_arrays({"x": stored}), 20, seed=1, recipe=T.MapRows(change)), 3)
    assert rows["x"] == [[index] * 3 for index in rows["index"]] and not stored.any()


def test_it_takes_and_gives_images_of_any_size_between_image_steps():
    def trimmed(row, rng):
        return {"image": Image.fromarray(row["image"][2:, 3:]), "height": len(row["image"])}

    images, crop = files(), T.CenterCrop(20)
    batch = next(feed_of(images, [T.Decode(), T.MapRows(trimmed), crop], 6, evaluate=True).numpy())
    for file, out, height in zip(images, batch["image"], batch["height"], strict=False):
        right = np.asarray(opened(file))[2:, 3:]
        top, left = (round((side - 20) / 2) for side in right.shape[:2])
        assert np.array_equal(out, right[top : top + 20, left : left + 20])
        assert height == len(right) + 2
    decode = T.MapRows(lambda row, rng: {"image": opened(row["image"])})
    assert rows_of(feed_of(images, [decode, crop]), 1) == rows_of(feed_of(images, crop), 1)
    with pytest.raises(ValueError, match="no fixed size"):
        feed_of(images, decode)


def test_a_length_that_varies_only_later_needs_a_schema():
    def counted(row, rng):
        return {"tokens": [7] * (1 + (row["index"] == 15))}

    with pytest.raises(DataError, match=r"row 15 .* shape .2,.*schema="):
        next(Feed(SOURCE, 20, seed=1, recipe=T.MapRows(counted)).numpy())
    step = T.MapRows(counted, schema={"tokens": ((None,), "int32")})
    tokens = next(Feed(SOURCE, 20, evaluate=True, recipe=[step, T.PadSequences(2)]).numpy())[
        "tokens"
    ]
    assert tokens.dtype == np.int32 and tokens[14:16].tolist() == [[7, 0], [7, 7]]
    with pytest.raises(ValueError, match="needs `length`"):
        Feed(SOURCE, 20, seed=1, recipe=T.Compose([step, T.PadSequences()]))


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (None, "returned a NoneType"),
        ({"x": object()}, "no batch can hold"),
        ({"mask": 1}, "Rename"),
    ],
)
def test_a_result_that_is_no_row_is_refused(result, words):
    with pytest.raises(ValueError, match=words):
        Feed(SOURCE, 2, seed=1, recipe=T.MapRows(lambda row, rng: result))


@pytest.mark.parametrize("odd", ["L", "RGBA"])
def test_photos_with_other_channels_are_named_as_that(odd):
    def decode(row, _):
        return {"image": opened(row["image"]).convert(odd if row["index"] == 4 else "RGB")}

    with pytest.raises(DataError, match=r"'image' .*convert\('RGB'\)"):
        feed_of(files(), [T.MapRows(decode), T.Resize((8, 8))])


def test_a_schema_converts_images_of_any_size_unless_that_changes_them():
    def first(gain, dtype):
        def scaled(row, _):
            return {"image": row["image"] * gain}

        step = T.MapRows(scaled, schema={"image": ((None, None, 3), dtype)})
        return rows_of(feed_of(files(), [T.Decode(), step, T.CenterCrop(9)]), 1)

    assert first(1.0, "uint8") == rows_of(feed_of(files(), T.CenterCrop(9)), 1)
    with pytest.raises(DataError, match=r"'image' of float64 that uint8 cannot hold"):
        first(0.5, "uint8")
