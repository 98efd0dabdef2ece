import random
import threading

import numpy as np
import pytest

from tests.contract import joined_ranks, plain, rows_of
from towerfeed import DataError, Feed, GeneratorError, Ragged, SparseRows, from_arrays, from_libsvm
from towerfeed import transforms as T

RNG = np.random.default_rng(0)
X, WEIGHTS = RNG.normal(size=(30, 300)).astype("f4"), RNG.normal(size=(300, 40)).astype("f4")
LISTS = [list(range(1, 1 + row % 5)) for row in range(30)]
SOURCE = from_arrays({"x": X, "ids": LISTS, "text": [f"row {row}" for row in range(30)]})


def feed(fn, size=12, **options):
    return Feed(SOURCE, size, seed=1, recipe=T.MapBatch(fn), **options)


def noisy(batch, seeds):
    assert seeds.dtype == np.uint64 and seeds.shape == batch["index"].shape
    batch["x"] += (seeds >> 60).astype("f4")[:, None]
    batch["seed"] = seeds
    batch["ids"] = [ids[: seed % 3] for ids, seed in zip(batch["ids"], seeds.tolist(), strict=True)]
    batch["text"] = [text.decode().upper() for text in batch["text"]]
    return batch


def test_seeding_a_generator_that_threads_share_gets_a_warning():
    def reseeding(batch, seeds):
        return {"u": [np.random.seed(seed >> 32) or np.random.random() for seed in seeds.tolist()]}

    def own(batch, seeds):
        return {"u": [np.random.default_rng(seed).random() for seed in seeds]}

    with pytest.warns(UserWarning, match=r"reseeding .* numpy.random.*default_rng\(seeds\[i\]\)"):
        feed(reseeding)
    assert rows_of(feed(own), 2) == joined_ranks(feed(own), 3, 2)


@pytest.mark.parametrize("lanes", [None, 6])
def test_it_gives_one_stream_on_any_layout_and_after_a_resume(lanes):
    ours = feed(noisy, lanes=lanes)
    rows = rows_of(ours, 6)
    assert rows == joined_ranks(ours, 3, 6) == joined_ranks(ours, 12, 6)
    assert rows_of(ours.restore(ours.state(4)), 2) == {n: v[48:] for n, v in rows.items()}
    assert len(set(rows["seed"])) == 72
    for at, (row, seed) in enumerate(zip(rows["index"], rows["seed"], strict=True)):
        assert rows["x"][at] == (X[row] + np.float32(seed >> 60)).tolist()
        assert (rows["ids"][at], rows["text"][at]) == (LISTS[row][: seed % 3], b"ROW %d" % row)


def test_its_seeds_are_recorded():
    assert rows_of(feed(noisy, 3), 1)["seed"] == [
        13114832609675029847,
        14796048482033454435,
        11825977952058401674,
    ]


def test_evaluation_never_shows_it_padding_and_skips_what_is_for_training():
    recipe = [
        T.MapBatch(lambda batch, _: batch | {"x": batch["x"] * 0}, training_only=True),
        T.MapBatch(lambda batch, _: {"y": batch["x"][:, 0] + 1}),
    ]
    rows = rows_of(Feed(SOURCE, 16, evaluate=True, recipe=recipe))
    assert rows["y"] == [*(X[:, 0] + 1).tolist(), 0, 0] and set(rows) == {"y", "index", "mask"}
    assert set(rows_of(Feed(SOURCE, 16, seed=1, recipe=recipe), 1)["y"]) == {1}


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_rounding_is_not_taken_for_dependence(dtype):
    def product(batch, _):
        order = slice(None, None, 1 if len(batch["x"]) > 1 else -1)  # as BLAS may differ
        sums = (batch["x"][:, order, None] * WEIGHTS[order]).cumsum(1)[:, -1]
        return {"y": sums.astype(dtype), "z": batch["x"] @ WEIGHTS, "nan": batch["x"] * np.nan}

    step = next(feed(product).numpy())
    np.testing.assert_allclose(step["y"], X[step["index"]] @ WEIGHTS, 2e-3, 1e-3)


@pytest.mark.parametrize(
    "column",
    [
        lambda batch, seeds: batch["x"] - batch["x"].mean(0),
        lambda batch, seeds: batch["x"] / np.abs(batch["x"]).max(),
        lambda batch, seeds: batch["x"] + 0.01 * np.roll(batch["x"], 1, 0),
        lambda batch, seeds: np.random.default_rng(seeds).random(len(seeds)),
        lambda batch, seeds: np.arange(len(seeds)),
        lambda batch, seeds: batch["text"][::-1],
        lambda batch, seeds: batch["ids"][np.arange(len(seeds))[::-1]],
        lambda batch, seeds: np.zeros((len(seeds), 1 + batch["ids"].lengths.max())),
        lambda batch, seeds: batch["x"][:, :1].squeeze(),
    ],
)
def test_a_function_that_mixes_rows_is_refused(column):
    with pytest.raises(ValueError, match=r"MapBatch .* the stream would depend on them"):
        feed(lambda batch, seeds: {"y": column(batch, seeds)})


def test_a_function_that_draws_elsewhere_is_refused_and_leaves_no_trace():
    before = random.getstate()
    with pytest.raises(ValueError, match=r"two results .* Draw only from `seeds`"):
        feed(lambda batch, _: {"y": [random.random() for _ in batch["index"]]})
    assert random.getstate() == before


def test_what_it_returns_may_be_shared_or_used_again():
    images, mine = RNG.integers(0, 256, (30, 8, 8, 3), np.uint8), threading.local()

    def shared(batch, _):
        out = vars(mine).setdefault("out", np.empty(2**15, np.int64))[: len(batch["index"])]
        out[:] = batch["index"]
        batch["index"] += 1
        return {"image": batch["image"], "clean": batch["image"], "row": out}

    recipe = [T.MapBatch(shared), T.MapBatch(lambda batch, _: invert(batch))]
    steps = Feed(from_arrays({"image": images}), 8, seed=1, recipe=recipe).numpy()
    for step in [next(steps) for _ in range(400)]:
        assert (step["row"] == step["index"]).all() and (step["image"] == ~step["clean"]).all()
        assert (step["clean"] == images[step["index"]]).all()


def invert(batch):
    np.invert(batch["image"], out=batch["image"])
    return batch


def test_sparse_rows_and_tensors_pass(tmp_path):
    import torch

    (tmp_path / "a.svm").write_text("1 1:2 3:4\n0 2:5\n")
    source = from_libsvm(tmp_path / "a.svm", 4)
    [name] = [name for name, column in source.schema.items() if column.sparse]

    def doubled(batch, _):
        rows, twice = batch[name], torch.from_numpy(batch["index"]) * 2
        return {name: SparseRows(rows.starts, rows.columns, rows.values * 2), "twice": twice}

    step = next(Feed(source, 3, evaluate=True, recipe=T.MapBatch(doubled)).numpy())
    assert plain(step[name]) == [{0: 4, 2: 8}, {1: 10}, {}] and plain(step["twice"]) == [0, 2, 0]


def test_an_error_names_the_function_and_the_row():
    def picky(batch, _):
        if 21 in batch["index"]:
            raise KeyError("no")
        return batch

    with pytest.raises(GeneratorError, match=r"On row 21 .* picky of MapBatch raised Key") as told:
        rows_of(feed(picky, 30), 1)
    assert isinstance(told.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("odd", "remedy", "apply"),
    [
        ([0.5], "np.asarray(x, 'float64')", lambda x: np.asarray(x, "float64")),
        ([1, 2], "towerfeed.Ragged.from_rows(x)", Ragged.from_rows),
    ],
)
def test_the_remedy_for_another_shape_or_type_works(odd, remedy, apply):
    def run(convert):
        def fn(batch, _):
            return {"y": convert([odd if row == 21 else [1] for row in batch["index"]])}

        return rows_of(feed(fn, 30, evaluate=True))["y"]

    with pytest.raises(DataError) as told:
        run(list)
    assert remedy in str(told.value) and run(apply)[20:22] == [[1], odd]


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (None, "Return the batch"),
        ({"y": 1}, "one for each row"),
        ({"y": np.zeros(3)}, "one for each row"),
        ({"y": [object()] * 8}, "no batch can hold"),
        ({"mask": np.zeros(8)}, "Rename"),
    ],
)
def test_a_result_that_is_no_batch_is_refused(result, words):
    with pytest.raises(ValueError, match=words):
        feed(lambda batch, _: result)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("step", [T.MapRows, T.MapBatch])
def test_a_function_may_follow_padding_to_each_steps_width(step, side):
    def fn(values, _):
        four = np.ones((*np.shape(values["index"]), 4))  # as wide as the sample is
        return values | {"labels": np.where(values["ids_mask"], values["ids"], -1), "four": four}

    pad = T.PadSequences(multiple=1, keys=["ids"], side=side)
    ours, right = (Feed(SOURCE, 4, evaluate=True, recipe=r) for r in ([pad, step(fn)], pad))
    rows, padded = rows_of(ours), rows_of(right)
    assert rows == joined_ranks(ours, 4) and rows["ids"] == padded["ids"]
    assert rows["labels"][:30] == [[i or -1 for i in ids] for ids in padded["ids"][:30]]
    assert len(set(map(len, rows["ids"]))) > 1 and set(map(len, rows["four"])) == {4}


@pytest.mark.parametrize(
    ("before", "fn"),
    [
        ([], lambda batch, _: {"ids": batch["ids"][:, 1:]}),
        ([], lambda batch, _: {"x": batch["x"]}),
        ([T.MapRows(lambda row, _: row)], lambda batch, _: batch),
    ],
)
def test_other_widths_need_a_length(before, fn):
    def recipe(length):
        return [*before, T.PadSequences(length, keys=["ids"]), T.MapBatch(fn)]

    with pytest.raises(ValueError, match="Give PadSequences a `length`"):
        Feed(SOURCE, 4, seed=1, recipe=recipe(None))
    assert len(rows_of(Feed(SOURCE, 4, seed=1, recipe=recipe(8)), 1)["mask"]) == 4
