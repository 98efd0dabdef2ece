import pytest
import tensorflow as tf

import towerfeed
from tests import warm
from tests.support import assert_same, cut
from tests.tensors import joined, take


def features(data, split="train", batch=8, num_gpus=2, **options):
    return towerfeed.get_features(split, batch, num_gpus, data.dir, 1, "mnist", **options)


def tensors(towers):
    return [{k: v for k, v in tower.items() if tf.is_tensor(v)} for tower in towers]


@pytest.mark.filterwarnings("ignore:.*official CIFAR")
@pytest.mark.parametrize(
    ("dataset", "targets", "shape", "height", "depth", "classes"),
    [
        ("mnist", 1, [28, 28, 1], 28, 1, 10),
        ("mnist", 2, [1296], 36, 1, 10),
        ("norb", 1, [2, 32, 32], 32, 2, 5),
        ("cifar10", 1, [3, 24, 24], 24, 3, 10),
        ("affnist", 1, [40, 40, 1], 40, 1, 10),
    ],
)
def test_every_key_has_its_shape_and_type(data, dataset, targets, shape, height, depth, classes):
    towers = towerfeed.get_features("train", 6, 2, str(data.dir), targets, dataset, seed=1)
    image, label = ([3, *shape], "float32"), ([3], "int32")
    want = {"images": image, "recons_image": image, "recons_label": label}
    want |= {"labels": ([3, classes], "float32"), "index": ([3], "int64"), "mask": ([3], "float32")}
    want |= {"height": height, "depth": depth, "num_targets": targets, "num_classes": classes}
    want |= {"spare_image": image, "spare_label": label} if targets == 2 else {}
    want |= {"meta": ([3, 4], "int32")} if dataset == "norb" else {}
    assert isinstance(towers, list)
    assert [type(tower) for tower in towers] == [dict, dict]
    for tower in towers:
        got = {k: v if type(v) is int else (list(v.shape), v.dtype.name) for k, v in tower.items()}
        assert got == want


def test_in_a_graph_each_call_is_a_stream_and_each_session_starts_afresh(data):
    with tf.Graph().as_default():
        one, two = features(data, seed=5), features(data, seed=5, start_step=2)
        assert not tf.compat.v1.global_variables()
        assert one[1]["images"].shape == [4, 28, 28, 1]
        assert one[1]["images"].device.endswith("CPU:1")
        runs = []
        for _ in range(2):
            with tf.compat.v1.Session() as session:
                runs.append(joined(t for _ in range(9) for t in session.run(tensors(one))))
                later = joined(session.run(tensors(two)))
    want = take(one.feed, 9)
    assert_same(runs[0], want)
    assert_same(runs[1], want)
    assert_same(later, cut(want, 16, 24))


def test_in_a_graph_evaluation_ends_with_out_of_range(data):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        with pytest.warns(UserWarning, match="1 padding rows"):
            towers = features(data, "test")
        batch = joined(tower for _ in range(3) for tower in session.run(tensors(towers)))
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(tensors(towers))
    assert batch["index"].tolist() == [*range(23), -1]
    assert batch["recons_label"][-1] == -1
    assert not batch["labels"][-1].any()
    assert not batch["images"][-1].any()


def test_it_works_with_eager_execution_disabled(data):
    code = f"""
import tensorflow.compat.v1 as tf, towerfeed
tf.disable_v2_behavior()
towers = towerfeed.get_features("train", 8, 2, {str(data.dir)!r}, 1, "mnist", seed=5)
with tf.Session() as session:
    steps = [session.run([tower["index"] for tower in towers]) for _ in range(2)]
print([int(row) for step in steps for rows in step for row in rows])
"""
    want = take(towerfeed.load("mnist", "train", data.dir, batch_size=16, seed=5), 1)["index"]
    assert warm.python("-c", code)[0].strip() == str(want.tolist())


def test_eagerly_an_identical_second_call_warns(data):
    first = features(data, seed=991)
    with pytest.warns(UserWarning, match="same batch"):
        assert_same(joined(features(data, seed=991)), joined(first))
    assert_same(joined(first), take(first.feed, 1))


def test_inside_tf_function_it_points_to_towers(data):
    with pytest.raises(RuntimeError, match=r"load\(\.\.\.\)\.towers\(\)"):
        tf.function(lambda: features(data, seed=1), autograph=False)()


def test_a_remainder_warns_and_is_dropped(data):
    with pytest.warns(UserWarning, match="each step has 9 rows"):
        towers = features(data, batch=11, num_gpus=3, seed=1)
    assert [len(tower["mask"]) for tower in towers] == [3, 3, 3]


def test_an_unknown_dataset_lists_the_known_ones(data):
    with pytest.raises(ValueError, match="Unexpected") as caught:
        towerfeed.get_features("train", 8, 0, data.dir, 1, "x")
    assert str(caught.value) == "Unexpected dataset 'x', must be mnist, norb, cifar10, or affnist."
