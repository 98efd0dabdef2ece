import copy
import io
import multiprocessing
import os
import pickle
import random
import re
import threading
import time

import numpy as np
import pytest
from PIL import Image

import towerfeed
from tests.contract import joined_ranks, plain, rows_of
from tests.inputs.transforms.pictures import feed_of, files, opened, pictures
from tests.inputs.transforms.user import row_functions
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


def test_a_feed_of_lambdas_pickles_and_copies():
    lock, gain = threading.Lock(), 3
    rows = T.MapRows(lambda row, _: {"x": row["x"] * gain})
    recipe = [T.RandomApply(rows, p=1), T.MapBatch(lambda batch, _: {"x": batch["x"] + 1})]
    source = from_arrays({"x": np.arange(20.0)})
    got = rows_of(pickle.loads(pickle.dumps(Feed(source, 20, seed=1, recipe=recipe))), 1)
    assert got["x"] == [3 * row + 1 for row in got["index"]]
    locked = T.MapRows(lambda row, _: lock and row)
    assert copy.deepcopy(locked).fn is locked.fn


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


def test_processes_seed_the_global_generators_for_each_row():
    def feed(processes):
        step = T.MapRows(lambda row, rng: {"u": [random.random(), np.random.random()]}, processes)
        return Feed(SOURCE, 6, seed=1, recipe=step)

    right = rows_of(one := feed(1), 4)
    assert (
        right["u"][0] == [0.1672465077409948, 0.939075354579069]
        and len(np.unique(right["u"])) == 48
    )
    later = joined_ranks(feed(2).restore(one.state(2)), 2, 2)
    assert later == {name: values[12:] for name, values in right.items()}


@pytest.mark.filterwarnings("ignore:.*two results")
@pytest.mark.parametrize("processes", [0, 1])
def test_making_a_feed_leaves_the_programs_generators_alone(processes):
    import torch

    def draw(*_):
        return {"u": [random.random(), np.random.normal(), torch.rand(()).item()]}

    def draws(recipe):
        random.seed(1), np.random.seed(1), torch.manual_seed(1), draw()
        Feed(SOURCE, 2, seed=1, recipe=recipe)
        return draw()

    assert draws([T.MapRows(draw, processes), T.MapRows(lambda row, _: row)]) == draws(None)


@pytest.mark.parametrize(
    ("fn", "processes", "words"),
    [
        (lambda row, _: {"u": np.random.random()}, 0, "two results for row 0 .*processes=2"),
        (lambda row, _: {"rare": random.random() < 0}, 0, "draws from random, .*processes=2"),
        (lambda row, _: {"u": random.seed(7) or random.random()}, 0, "draws from random, "),
        (lambda row, _: {"u": np.random.default_rng().random()}, 1, "two results .* no generator"),
    ],
)
def test_a_function_that_does_not_repeat_gets_a_warning(fn, processes, words):
    with pytest.warns(UserWarning, match=f"test_map_rows.py:.* of MapRows .*{words}"):
        Feed(SOURCE, 2, seed=1, recipe=T.MapRows(fn, processes))


@pytest.mark.parametrize("processes", [0, 1])
def test_none_masks_a_row_and_so_does_an_exception_if_asked(processes):
    def choosy(row, _):
        if row["index"] % 7 == 1:
            raise OSError("unreadable")
        return None if row["index"] % 3 == 0 else row | {"ids": [1] * (row["index"] % 4)}

    recipe = [T.MapRows(choosy, processes), T.MapRows(lambda row, _: row | {"x": row["x"] + 1})]
    with pytest.raises(GeneratorError, match=r"On row 1 .* choosy of MapRows raised OSError"):
        Feed(SOURCE, 20, seed=1, recipe=recipe)
    with pytest.warns(UserWarning, match="unreadable.* has mask 0") as heard:
        rows = rows_of(Feed(SOURCE, 20, seed=1, recipe=recipe, on_error="mask"), 2)
    named = {int(re.match(r"On row (\d+)", str(each.message))[1]) for each in heard}
    assert named == {1, 8, 15} and sorted(rows["index"]) == sorted([*range(20)] * 2)
    for at, row in enumerate(rows["index"]):
        real = row % 7 != 1 and row % 3 != 0
        right = (1, row + 1, b"row %d" % row, [1] * (row % 4)) if real else (0, 0, b"", [])
        assert tuple(rows[name][at] for name in ("mask", "x", "text", "ids")) == right


def test_masked_rows_are_the_same_on_any_layout_even_if_a_rank_has_no_other():
    step = T.MapRows(
        lambda row, rng: row | {"ids": [7] * row["index"]} if rng.random() < 0.5 else None,
        schema={"ids": ((None,), int)},
    )
    for options in {"seed": 1}, {"seed": 1, "lanes": 4}, {"seed": 1, "evaluate": True}:
        feed = Feed(SOURCE, 4, recipe=[step, T.PadSequences(20)], **options)
        rows = rows_of(feed, 5)
        assert rows == joined_ranks(feed, 4, 5) and set(rows["mask"]) == {0, 1}


def test_a_function_that_fails_on_every_sampled_row_raises_even_under_mask():
    with pytest.raises(GeneratorError, match=r"On row 0 .* raised KeyError"):
        Feed(SOURCE, 2, seed=1, recipe=T.MapRows(lambda row, _: row["typo"]), on_error="mask")


def test_a_sample_of_none_needs_a_schema():
    def late(row, _):
        return {"x": row["x"]} if row["index"] > 17 else None

    with pytest.raises(DataError, match=r"None for all.* every column"):
        Feed(SOURCE, 2, seed=1, recipe=T.MapRows(late))
    step = T.MapRows(late, schema={"x": ((), "float64")})
    assert rows_of(Feed(SOURCE, 2, evaluate=True, recipe=step))["x"] == [0] * 18 + [18, 19]


def test_a_picture_that_fails_as_it_is_decoded_is_masked():
    whole = files()[0]
    step = T.MapRows(lambda row, _: {"image": Image.open(io.BytesIO(row["image"]))})
    with pytest.warns(UserWarning, match="row 9 .* cannot be decoded"):
        feed = feed_of([whole] * 9 + [whole[:-200]], step, 10, on_error="mask")
        rows = rows_of(feed, 1)
    assert rows["mask"] == [row != 9 for row in rows["index"]]


def test_nested_results_are_named_as_from_dataset_names_them():
    step = T.MapRows(lambda row, _: {"target": {"area": row["x"]}})
    assert rows_of(Feed(SOURCE, 20, evaluate=True, recipe=step))["target/area"] == [*range(20)]


def test_threads_says_how_many_calls_run_at_once():
    meeting, seen = threading.Barrier(5, timeout=60), set()

    def meet(row, _):
        if threading.current_thread() is not threading.main_thread():
            meeting.wait()
        return row

    def note(row, _):
        seen.add(threading.get_ident())
        return row

    recipe = [T.MapRows(meet, threads=5), T.MapRows(note, threads=1)]
    assert rows_of(Feed(from_arrays({"x": range(10)}), 10, evaluate=True, recipe=recipe))["x"] == [
        *range(10)
    ]
    assert len(seen - {threading.get_ident()}) == 1
    with pytest.raises(ValueError, match="either processes or threads"):
        T.MapRows(note, 2, threads=2)


@pytest.mark.parametrize("shape", [(6, 8, 3), (6, 8), (3, 6, 8)])
@pytest.mark.parametrize("between", [[], [T.MapRows(lambda row, _: row)]])
def test_sizes_may_first_differ_after_the_sample_if_a_later_step_gives_one(shape, between):
    def load(row, _):
        sides = tuple(side + 3 * (side > 3 and row["index"] > 15) for side in shape)
        parts = np.full([side for side in sides if side > 3], row["index"])
        return {"image": np.full(sides, row["index"], np.uint8), "parts": parts}

    recipe = [T.MapRows(load), *between, T.Compose(T.Resize((5, 5)), masks="parts")]
    step = next(Feed(SOURCE, 20, evaluate=True, recipe=recipe).numpy())
    assert step["image"].shape[:3] == step["parts"].shape == (20, 5, 5)
    assert (step["index"] == step["image"].T).all() and (step["index"] == step["parts"].T).all()


@pytest.mark.parametrize("first_odd", [3, 15])
def test_a_spectrogram_is_told_to_put_its_time_first(first_odd):
    def feed(move=lambda x: x, schema=None):
        def mel(row, _):
            return {"mel": move(np.ones((80, 9 + (row["index"] >= first_odd)), "f4"))}

        recipe = [T.MapRows(mel, schema=schema), *[T.PadSequences(10)] * bool(schema)]
        return next(Feed(SOURCE, 20, evaluate=True, recipe=recipe).numpy())

    with pytest.raises(ValueError, match=r"crop or pad") as told:
        feed()
    move, schema = re.search(r"return (.*) in place.* schema=(\{.*\})", str(told.value)).groups()
    step = feed(eval(f"lambda x: {move}"), eval(schema))
    assert "Resized" not in str(told.value) and step["mel"].shape == (20, 10, 80)
    assert step["mel_mask"].sum(1).tolist() == [9] * first_odd + [10] * (20 - first_odd)


def test_an_image_of_many_bands_is_told_how_to_give_its_layout():
    def first(bands, schema=None):
        step = T.MapRows(lambda *_: {"image": np.zeros((64, 64, bands), np.uint8)}, schema=schema)
        return next(Feed(SOURCE, 2, seed=1, recipe=[step, T.RandomCrop(9)]).numpy())["image"]

    with pytest.raises(ValueError, match="layout") as told:
        first(24)
    schema = eval(re.search(r"schema=(\{.*\})", str(told.value))[1], {"towerfeed": towerfeed})
    assert "from_arrays" not in str(told.value) and first(24, schema).shape == (2, 9, 9, 24)
    with pytest.raises(ValueError, match="Crop or resize it yourself"):
        first(200)


@pytest.mark.parametrize("shapes", [[(9, 9, 3), (9, 9)], [(3, 9, 9), (1, 9, 9)]])
def test_a_grey_photo_after_the_sample_is_named_as_that(shapes):
    step = T.MapRows(lambda row, _: {"image": np.zeros(shapes[int(row["index"] == 15)], "f4")})
    with pytest.raises(DataError, match=r"row 15 .*convert\('RGB'\)"):
        rows_of(Feed(SOURCE, 20, evaluate=True, recipe=step))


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


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ((1, 2), "returned a tuple"),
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
