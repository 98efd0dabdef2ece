import itertools
import json
import re
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import towerfeed
from tests.contract import rows_of
from tests.inputs.adapters.feeds import numbers, of_every_kind, pictures
from tests.support import assert_same, cluster
from towerfeed import Feed
from towerfeed.inputs.adapters import jax as adapter

jax.config.update("jax_num_cpu_devices", 8)


def grid(*spec):
    """Its devices are out of order, as those of a mesh laid out for speed are."""
    devices = np.array(jax.devices())[[3, 0, 6, 1, 7, 2, 4, 5]].reshape(4, 2)
    return NamedSharding(Mesh(devices, ("data", "model")), P(*spec))


SHARDINGS = {
    "default": (lambda: None, 2),
    "device": (lambda: jax.devices()[3], 16),
    "mesh": (lambda: grid().mesh, 4),
    "explicit axes": (lambda: jax.make_mesh((2, 4), ("data", "model")), 8),
    "data": (lambda: grid("data"), 4),
    "second axis": (lambda: grid("model"), 8),
    "both axes": (lambda: grid(("model", "data")), 2),
    "later axes too": (lambda: grid("data", "model"), 4),
    "replicated": (lambda: grid(), 16),
}


@pytest.mark.parametrize("options", [{}, {"evaluate": True}])
@pytest.mark.parametrize("name", SHARDINGS)
def test_each_device_holds_its_part_of_numpys_step(name, options):
    feed, (sharding, rows) = pictures(side=8, **options), SHARDINGS[name]
    pairs = list(itertools.islice(zip(feed.jax(sharding(), 1), feed.numpy(1), strict=True), 5))
    assert len(pairs) == (3 if options else 5)
    for batch, right in pairs:
        assert list(batch) == list(right)
        for key, array in batch.items():
            assert array.shape == right[key].shape and array.committed
            assert array.sharding == pairs[0][0][key].sharding
            assert jax.typeof(array) == jax.typeof(pairs[0][0][key])
            for shard in array.addressable_shards:
                assert shard.data.shape[0] == rows and shard.data.devices() == {shard.device}
                np.testing.assert_array_equal(shard.data, right[key][shard.index])


def test_a_jitted_function_is_compiled_once_and_may_use_up_its_batch():
    traces, feed = [], pictures(side=8)
    double = jax.jit(lambda image: traces.append(1) or 2 * image, donate_argnums=0)
    for batch, right in itertools.islice(zip(feed.jax(grid("data")), feed, strict=True), 4):
        assert batch["image"].sharding == grid("data")
        np.testing.assert_array_equal(double(batch["image"]), 2 * right["image"])
    assert len(traces) == 1


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_a_transfer_guard_lets_the_feed_through_and_stays_on(monkeypatch, on_a_thread):
    monkeypatch.setattr(adapter, "_copies", lambda _: on_a_thread)
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        batches = list(itertools.islice(numbers().jax(), 3))
        with pytest.raises(Exception, match="Disallowed"):
            jax.jit(jax.numpy.sum)(np.ones(3))
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    assert rows_of(batches, 3) == rows_of(numbers(), 3)


@pytest.mark.parametrize("on_a_thread", [False, True])
@pytest.mark.parametrize(("given", "spec"), [(None, P("data")), (P("model"), P("model"))])
def test_under_set_mesh_batches_lie_on_that_mesh(monkeypatch, given, spec, on_a_thread):
    monkeypatch.setattr(adapter, "_copies", lambda _: on_a_thread)
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices()[4:])
    with jax.set_mesh(mesh):
        for batch, right in itertools.islice(zip(numbers().jax(given), numbers(), strict=True), 3):
            assert batch["x"].sharding == NamedSharding(mesh, spec)
            assert jax.jit(jax.numpy.sum)(batch["x"]) == right["x"].sum()


def test_the_public_calls_alone_give_the_same(monkeypatch):
    assert adapter._batched_put, "JAX has moved it, which makes feed.jax slower."
    monkeypatch.setattr(adapter, "_batched_put", None)
    assert rows_of(numbers().jax(grid("data")), 3) == rows_of(numbers(), 3)


@pytest.mark.parametrize(
    ("key", "kind"),
    [("name", "bytes"), ("tokens", "ragged"), ("words", "bytes"), ("bag", "sparse")],
)
def test_columns_that_no_array_holds_are_refused_by_name(key, kind):
    with pytest.raises(ValueError, match=f"Column '{key}' is {kind}"):
        Feed(of_every_kind(keys=["dense", key]), 8, seed=1).jax()


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        (lambda: P("data"), "sharding must be a NamedSharding"),
        (lambda: jax.devices(), "sharding must be a NamedSharding"),
        (lambda: Mesh(np.array(jax.devices()[:3]), ("x",)), "16 does not divide into 3"),
        (lambda: grid(None, None, None, "model"), "Column 'image' has the shape"),
    ],
)
def test_a_sharding_that_does_not_fit_is_refused(sharding, message):
    with pytest.raises(ValueError, match=message):
        next(pictures(side=8).jax(sharding()))


def column(values, dtype):
    """One value a step."""
    source = towerfeed.from_arrays({"x": np.repeat(np.array(values, dtype), 8)})
    return Feed(source, 8, evaluate=True)


@pytest.mark.parametrize(
    ("dtype", "fits", "too_large"),
    [
        ("i8", 2**31 - 1, 2**31),
        ("i8", -(2**31), -(2**31) - 1),
        ("u8", 2**32 - 1, 2**32),
        ("f8", np.inf, -1e39),
        ("c16", 1 + 2j, 1e39j),
    ],
)
def test_without_x64_a_number_that_does_not_fit_is_an_error_that_stays(dtype, fits, too_large):
    batches = column([fits, fits, too_large, fits], dtype).jax()
    for _ in range(2):
        assert next(batches)["x"].tolist() == [fits] * 8
    for _ in range(2):
        with pytest.raises(ValueError, match=f"'x' holds {re.escape(str(too_large))}.*enable_x64"):
            next(batches)


def test_without_x64_rounding_gets_one_warning():
    batches = column([0.5, np.nan, 0.1, 0.2], "f8").jax()
    with warnings.catch_warnings(action="error"):
        next(batches), next(batches)
    with pytest.warns(UserWarning, match="'x' is rounded from float64 to float32") as caught:
        assert [batch["x"][0] for batch in batches] == [np.float32(0.1), np.float32(0.2)]
    assert len(caught) == 1


@pytest.mark.parametrize("on_a_thread", [False, True])
@pytest.mark.parametrize(("dtype", "value"), [("i8", 2**62 + 1), ("f8", 0.1)])
def test_with_x64_every_bit_arrives(monkeypatch, dtype, value, on_a_thread):
    monkeypatch.setattr(adapter, "_copies", lambda _: on_a_thread)
    feed = column([value] * 3, dtype)
    with jax.enable_x64(True):
        for batch, right in zip(feed.jax(), feed, strict=True):
            assert batch["x"].dtype == dtype
            assert_same(batch, right)


@pytest.fixture(scope="module")
def processes():
    script = Path(__file__).with_name("process.py")
    return [json.loads(out.splitlines()[-1]) for out in cluster([script, 0], [script, 1])]


@pytest.mark.parametrize(
    ("layout", "computed"),
    [
        ("default", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("model axis within a process", [[0, 1, 2, 3], [4, 5, 6, 7]]),
        ("model axis across processes", [list(range(8))] * 2),
        ("interleaved", [[0, 1, 4, 5], [2, 3, 6, 7]]),
    ],
)
def test_two_processes_compute_only_their_own_rows_of_global_arrays(processes, layout, computed):
    for found, places in zip(processes, computed, strict=True):
        assert found[layout]["train"] == rows_of(numbers(), 3)["x"]
        assert found[layout]["evaluation"] == [17, 3 * sum(range(17))]
        assert found[layout]["computed"] == places


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("seed", "seed is 0 on host 0 but 1 on host 1"),
        ("no seed", "Pass one seed on every host"),
        ("no seed for a shard", "Pass one seed on every rank"),
        ("data", "rows is 40 on host 0 but 41 on host 1"),
        ("start", "position is 0 on host 0 but 8 on host 1"),
        ("batch size", "batch_size is 8 on host 0 but 9 on host 1"),
        ("sharding", "the sharding's fingerprint is"),
    ],
)
def test_processes_that_disagree_all_fail_at_the_start(processes, case, message):
    assert all(message in found[case] for found in processes)


def test_several_processes_need_a_length_for_what_a_function_computes(processes):
    for found in processes:
        assert "lengths of 't'" in found["computed"] and "length=" in found["computed"]
        assert found["fixed"] == [8, 40]
        assert found["own"] == [8, max(rows_of(numbers(), 1)["index"])]


def test_a_process_may_feed_its_own_device_alone(processes):
    assert processes[0]["alone"] == rows_of(numbers(), 1)["x"]


def test_processes_compare_their_feeds_under_a_mesh_and_a_transfer_guard(processes):
    first = rows_of(numbers(), 1)["x"]
    assert [found["guarded"] for found in processes] == [first[:4], first[4:]]
