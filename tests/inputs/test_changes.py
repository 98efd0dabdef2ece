"""Changing a run on purpose, with restore(state, allow=)."""

import collections
import json

import numpy as np
import pytest

import towerfeed
from tests.inputs.sampling.mixtures import (
    SIZES,
    by_position,
    documented,
    mixture,
    names_in,
    own_order,
    part,
    saved,
    steps,
    text,
)
from tests.reference import stream_rows
from tests.support import ROOT, assert_same
from towerfeed import Feed, Part, Recipe, mix
from towerfeed import transforms as T
from towerfeed.inputs.adapters import agreement


def pictures(count=30):
    images = np.random.default_rng(0).integers(0, 256, (count, 12, 12, 3), np.uint8)
    return towerfeed.from_arrays({"image": images, "label": np.arange(count) % 3}, layout="HWC")


def refusal(feed, state, allow=()):
    with pytest.raises(ValueError, match="another stream") as caught:
        feed.restore(state, allow)
    return str(caught.value)


RECIPES = [
    None,
    Recipe(crop=8, flip=True),
    Recipe(pad=1, mean=0.5),
    [T.RandomCrop(6), T.Normalize([0.5] * 3, [1] * 3), T.MixUp(num_classes=3)],
    [T.RandomCrop(10)],
]


@pytest.mark.parametrize("before", range(len(RECIPES)))
def test_another_recipe_goes_on_as_if_it_had_always_been_there(before):
    state = saved(Feed(pictures(), 4, seed=1, recipe=RECIPES[before]), 5)
    for recipe in RECIPES[:before] + RECIPES[before + 1 :]:
        feed = Feed(pictures(), 4, seed=1, recipe=recipe)
        message = refusal(feed, state, "mixture")
        assert "The recipe differs" in message
        assert 'allow="recipe"' in message
        changed = feed.restore(state, "recipe")
        assert_same(steps(changed, 1)[0], steps(feed, 1, start_step=5)[0])
        assert changed.state(2) == feed.state(7)


def test_a_released_state_takes_another_recipe():
    folder = ROOT / "tests/fixtures/format_1"
    feed = Feed(towerfeed.from_records(folder, "gzip"), 4, seed=0, recipe=[T.CenterCrop(2)])
    resumed = feed.restore(json.loads((folder / "state.json").read_text()), ["recipe"])
    assert by_position(resumed, 2, key="index").tolist() == stream_rows(7, 5, 8, 6).tolist()


def test_load_takes_another_recipe_but_no_other_split(data):
    def load(**options):
        return towerfeed.load("mnist", "train", data.dir, batch_size=8, seed=1, **options)

    assert load(shift=0).restore(load().state(2), "recipe").state(0) == load(shift=0).state(2)
    assert "The data differs" in refusal(load(validate=True), load().state(2), "recipe")


@pytest.mark.parametrize(
    ("rows", "options", "kind"),
    [
        (31, {}, "data"),
        (30, {"lanes": 2}, "order"),
        (30, {"repeats": 2}, "order"),
        (30, {"shuffle": False}, "order"),
        (30, {"balance": "label"}, "order"),
    ],
)
def test_allow_is_not_named_where_it_would_not_help(rows, options, kind):
    state = Feed(pictures(), 4, seed=1).state(1)
    feed = Feed(pictures(rows), 4, seed=1, recipe=Recipe(crop=8), **options)
    for allow in ((), ("recipe", "mixture")):
        message = refusal(feed, state, allow)
        assert f"The {kind} differs" in message
        assert ("The recipe differs" in message, "allow" in message) == (not allow, False)


def test_a_recipe_and_a_mixture_that_both_differ_need_both():
    parts = {"a": pictures(), "b": pictures(9)}
    state = Feed(mix(parts, {"a": 1, "b": 1}), 4, seed=1).state(3)
    feed = Feed(mix(parts, {"a": 1, "b": 3}), 4, seed=1, recipe=RECIPES[3])
    for allow in ((), "recipe", "mixture"):
        assert 'allow=("recipe", "mixture")' in refusal(feed, state, allow)
    assert feed.restore(state, {"recipe", "mixture"}).consumed(1) == {"a": 7, "b": 9}


def test_a_mixing_partner_from_before_a_change_is_the_row_itself():
    parts = {"a": pictures(), "b": pictures(9)}
    state = Feed(mix(parts, {"a": 1, "b": 1}), 3, seed=1).state(1)
    feed = Feed(mix({"b": parts["b"]}, {"b": 1}), 3, seed=1, recipe=RECIPES[3])
    batch = steps(feed.restore(state, ("mixture", "recipe")), 1)[0]
    np.testing.assert_allclose(batch["label"][0], np.eye(3)[batch["index"][0] % 3], atol=1e-6)


@pytest.mark.parametrize("allow", ["data", ["recipe", "seed"], True, None])
def test_nothing_else_can_be_allowed(allow, tmp_path):
    feed = Feed(pictures(), seed=0)
    with pytest.raises(ValueError, match="allow takes"):
        feed.restore(feed.state(0), allow)
    with pytest.raises(ValueError, match="allow takes"):
        towerfeed.Checkpoint(tmp_path, feed, [], allow=allow)


def test_a_checkpoint_passes_allow_to_its_feed_and_its_loaders(tmp_path):
    pytest.importorskip("torch")
    feed = Feed(mixture({"a": 1, "b": 1}), 4, seed=1)
    loader = feed.torch("cpu")
    next(iter(loader))
    towerfeed.Checkpoint(tmp_path, feed, [loader]).save(1)
    feed = Feed(mixture({"b": 1, "c": 3}), 4, seed=1)
    loader = feed.torch("cpu")
    with pytest.raises(towerfeed.DataError, match='allow="mixture"'):
        towerfeed.Checkpoint(tmp_path, feed, [loader])
    checkpoint = towerfeed.Checkpoint(tmp_path, feed, [loader], allow="mixture")
    assert checkpoint.feed.consumed(1) == {"b": 3, "c": 3}
    assert next(iter(loader))["x"].tolist() == by_position(checkpoint.feed, 1).tolist()
    checkpoint.save(1)
    assert towerfeed.Checkpoint(tmp_path, feed, [feed.torch("cpu")]).step == 2


@pytest.mark.parametrize("options", [{}, {"lanes": 2, "repeats": 3}])
def test_a_state_restores_on_any_schedule_that_agrees_on_the_past(options):
    past = {0: {"a": 1, "b": 3}, 10: {"a": 1, "b": 1}}
    state = saved(Feed(mixture(past | {41: {"a": 1, "b": 0}}), 8, seed=1, **options), 5)
    same = {0: {"a": 0.25, "b": 0.75}, 7: {"a": 2, "b": 6}, 10: past[10], 40: {"a": 0, "b": 1}}
    feed = Feed(mixture(same), 8, seed=1, **options)
    for allow in ((), "mixture"):
        assert (by_position(feed.restore(state, allow), 9) == by_position(feed, 14)[40:]).all()
    message = refusal(Feed(mixture(past | {39: past[0]}), 8, seed=1, **options), state)
    assert (
        "from position 39, the weights are {'a': 1, 'b': 1} saved but {'a': 1, 'b': 3}" in message
    )
    assert 'allow="mixture"' in message


def test_other_parts_are_named():
    state = Feed(mixture({"a": 1, "b": 1}), 8, seed=1).state(2)
    for weights, cause in (
        ({"a": 1, "b": 1, "c": 0}, "part 'c' was added"),
        ({"a": 1}, "part 'b' was dropped"),
        ({"b": 1, "a": 1}, "its parts are in another order"),
    ):
        assert f"The mixture differs: {cause}" in refusal(Feed(mixture(weights), seed=1), state)


def test_a_name_keeps_its_rows_even_while_it_is_dropped():
    state = Feed(mixture({"a": 1, "b": 1}), 8, seed=1).state(2)
    without = Feed(mixture({"a": 1}), 8, seed=1).restore(state, "mixture").state(1)
    other = Feed(mix({"a": part("a"), "b": part("c")}, {"a": 1, "b": 1}), seed=1)
    for each in (state, without):
        message = refusal(other, each, "mixture")
        assert "The data differs: part 'b'" in message
        assert "allow" not in message


def random_schedule(rng, names, position):
    starts = [0, *rng.integers(1, position + 150, rng.integers(3)).tolist()]
    schedule = {start: {name: int(rng.choice([0, 1, 3, 4])) for name in names} for start in starts}
    for weights in schedule.values():  # A sum of 20 keeps the cycles short.
        weights[rng.choice(names)] += 20 - sum(weights.values())
    return schedule


class Run:
    """A random history of kills, restores and changes. It notes each row at its position."""

    def __init__(self, seed, **options):
        self.rng, self.options, self.x = np.random.default_rng(seed), options, np.zeros(0, int)
        self.lanes, self.grouped = options.get("lanes", 1), "group_by" in options
        self.seeds = {name: f"9/name/{name}" for name in SIZES}
        self.schedule = random_schedule(self.rng, list("abc"), 0)
        self.effective, self.changes = dict(self.schedule), []
        first = mixture(self.schedule)
        if seed % 3 == 0:
            first = mix([Part(part(name), ratio) for ratio, name in enumerate("abc", 1)])
            self.seeds |= {name: f"9/part/{number}" for number, name in enumerate("abc")}
            self.effective = None
        feed = self.feed(first, 9)
        self.go(feed.restore(feed.state(0)))
        if self.effective is None:
            self.changes.append(len(self.x))
            self.go(self.feed(mixture(self.schedule)).restore(self.state, "mixture"))
        for _ in range(8):
            self.restart()

    def feed(self, source, seed=0):
        size = 12 if self.grouped else 6 * int(self.rng.integers(1, 4))
        return Feed(source, size, seed=seed, **self.options)

    def go(self, feed, count=None):
        count = int(self.rng.integers(5)) if count is None else count
        world = int(self.rng.choice([1, 2, 3]))
        slices = [steps(feed, count, shard=(rank, world)) for rank in range(world)]
        for step in zip(*slices, strict=True):
            x = np.concatenate([batch["x"] for batch in step])
            self.x = np.append(self.x, x.reshape(self.lanes, -1).T)
        self.state, self.last, counts = (
            saved(feed, count),
            feed,
            collections.Counter(names_in(self.x)),
        )
        for name, rows in feed.consumed(count).items():
            assert rows == counts["abc"[name] if isinstance(name, int) else name]
        self.taken = count

    def restart(self):
        kind, position = self.rng.choice(["kill", "future", "change"]), len(self.x)
        if kind == "future":
            future = random_schedule(self.rng, list(self.schedule[0]), 0)
            future = {position + 1 + start: weights for start, weights in future.items()}
            self.schedule = {s: w for s, w in self.schedule.items() if s <= position} | future
            if self.effective:
                self.effective = {s: w for s, w in self.effective.items() if s <= position} | future
        if kind == "change":
            return self.change(position)
        allow = "mixture" if self.rng.integers(2) else ()
        feed = self.feed(mixture(self.schedule)).restore(self.state, allow)
        if kind == "kill":
            assert feed.state(0) == self.state
            unbroken = by_position(self.last, self.taken + 6, self.lanes)
            following = unbroken[self.taken * self.last.batch_size :]
            assert (by_position(feed, 6, self.lanes)[:36] == following[:36]).all()
        return self.go(feed)

    def change(self, position):
        names = self.rng.permutation(list(SIZES))[: self.rng.integers(1, 6)].tolist()
        schedule = random_schedule(self.rng, names, position)
        try:
            feed = self.feed(mixture(schedule)).restore(self.state, "mixture")
        except ValueError as error:
            if not self.grouped or "with a weight of 0" not in str(error):
                raise
            schedule = {s: dict.fromkeys(self.schedule[0], 0) | w for s, w in schedule.items()}
            feed = self.feed(mixture(schedule)).restore(self.state, "mixture")
        self.schedule = schedule
        self.changes.append(position)
        if self.effective:
            now = schedule[max(start for start in schedule if start <= position)]
            self.effective = {s: w for s, w in self.effective.items() if s < position}
            self.effective |= {position: now} | {s: w for s, w in schedule.items() if s > position}
        self.go(feed)

    def own(self, name):
        options = {k: v for k, v in self.options.items() if k not in ("repeats", "group_by")}
        return own_order(name, self.seeds[name], len(self.x) + self.lanes, **options)


@pytest.mark.filterwarnings("ignore:This mixture's cycle pins")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "options",
    [{}, {"lanes": 3}, {"shuffle": False, "lanes": 2}, {"repeats": 4}, {"repeats": 5, "lanes": 2}],
)
def test_no_history_repeats_or_skips_a_row(seed, options):
    run = Run(seed, **options)
    repeats, own = options.get("repeats", 1), {name: run.own(name) for name in SIZES}
    for lane in range(run.lanes):
        x, rows = run.x[lane :: run.lanes], {n: iter(own[n][lane :: run.lanes]) for n in own}
        for place, (value, name) in enumerate(zip(x, names_in(x), strict=True)):
            # A change may cut a row's repeats short, and nothing else may.
            drawn = place % repeats == 0 or place * run.lanes in run.changes
            assert value == (next(rows[name]) if drawn else x[place - 1])
        if run.effective and repeats == 1:
            turns = documented.turns(9, run.effective, lane, run.lanes)
            assert names_in(x) == [next(turns) for _ in x]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("options", [{}, {"lanes": 3}, {"repeats": 2}])
def test_no_history_with_grouping_repeats_or_skips_a_row(seed, options):
    run, repeats = Run(seed, group_by="size", **options), options.get("repeats", 1)
    left = -len(run.x) % (run.state["mixture"]["pool"] * repeats)
    run.go(run.last.restore(run.state), left // 12)
    for lane in range(run.lanes):
        x = run.x[lane :: run.lanes][::repeats]
        for name in SIZES:
            found = sorted(x[x // 1000 == ord(name)])
            assert found == sorted(run.own(name)[lane :: run.lanes][: len(found)])


def test_with_grouping_a_change_waits_for_the_end_of_the_pool():
    feed = Feed(mixture({"a": 1, "b": 1}), 9, seed=1, group_by="size")  # A pool is 7 steps.
    dropped = Feed(mixture({"d": 1, "a": 0}), 9, seed=1, group_by="size")
    message = refusal(dropped, feed.state(3), "mixture")
    assert "up to position 63. Keep that part until then, with a weight of 0" in message
    assert "allow" not in refusal(dropped, feed.state(3))
    kept = Feed(mixture({"d": 1, "a": 0, "b": 0}), 9, seed=1, group_by="size")
    changed = kept.restore(feed.state(3), "mixture")
    x = by_position(changed, 6)
    assert (x[:36] == by_position(feed, 7)[27:]).all()
    assert set(names_in(x[36:])) == {"d"}
    assert (by_position(dropped.restore(changed.state(4), "mixture"), 2) == x[36:]).all()


def test_a_fixed_mixture_is_left_by_restoring_and_saving_again():
    old = Feed(mix([Part(part("a")), Part(part("b"), 3, usage=0.5), Part(part("c"))]), 10, seed=1)
    new = Feed(mixture({"a": 0, "b": 1}), 10, seed=1)
    message = refusal(new, old.state(3), "mixture")
    assert "restore it on that mixture and save again" in message
    assert "allow" not in message
    state = saved(old.restore(old.state(3)), 0)
    assert state == old.state(3) | {"mixture": state["mixture"]}
    assert 'allow="mixture"' in refusal(new, state)
    assert "by place" in refusal(Feed(mixture({"b": 1, "a": 1}), seed=1), state, "mixture")
    x, left = by_position(old, 20), new.restore(state, "mixture")
    assert (by_position(left, 5) == x[x // 1000 == ord("b")][18:68]).all()
    back = Feed(mixture({"c": 1}), 10, seed=1).restore(saved(left, 5), "mixture")
    assert (by_position(back, 2) == x[x // 1000 == ord("c")][6:26]).all()
    for source, each in ((mix([Part(part(n)) for n in "abc"]), state), (old.source, left.state(1))):
        message = refusal(Feed(source, seed=1), each, "mixture")
        assert "The mixture differs" in message
        assert "mix({name: source}, weights)" in message


def test_workers_must_agree_on_the_weights_to_come_and_on_the_last_change():
    def described(feed):
        description = feed._resolve().describe()
        return agreement.exchange(description, lambda row: [row])[0]

    one = Feed(mixture({0: {"a": 1, "b": 1}, 99: {"a": 1, "b": 2}}), 8, seed=1)
    two = Feed(mixture({0: {"a": 1, "b": 1}, 99: {"a": 1, "b": 3}}), 8, seed=1)
    agreement.check([described(one.restore(two.state(0))), described(one)])
    with pytest.raises(ValueError, match="the mixture's weights"):
        agreement.check([described(one), described(two)])
    states = [Feed(mixture({"a": 1, "b": weight}), 8, seed=1).state(2) for weight in (3, 7)]
    with pytest.raises(ValueError, match="the mixture's parts"):
        agreement.check([described(one.restore(state, "mixture")) for state in states])
    names = dict.fromkeys(map(str, range(300)), part("a"))
    large = Feed(mix(names, dict.fromkeys(names, 1)), seed=1)
    assert len(json.dumps(described(large))) < 1000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade"),
        ({"parts": None}, "damaged"),
        ({"phases": []}, "damaged"),
        ({"phases": [{"start": 0, "weights": [10**12, 1]}]}, "damaged"),
        ({"dropped": [{"name": "z", "seed": "z", "more": [1, 2]}]}, "damaged"),
        ({"since": -1}, "damaged"),
    ],
)
def test_a_damaged_mixture_state_is_refused(change, message):
    feed = Feed(mixture({"a": 1, "b": 1}), seed=1)
    state = feed.state(1)
    with pytest.raises(ValueError, match=message):
        feed.restore(state | {"mixture": state["mixture"] | change})


def test_mixture_states_of_version_1_still_open():
    states = json.loads((ROOT / "tests/fixtures/mixture_1/states.json").read_text())
    for name, weights, options, consumed, rows in (
        (
            "fixed",
            {"a": 1, "b": 1},
            {},
            [6, 12],
            "a3 b10 b26 a4 b39 a9 a22 b30 a13 b27 a19 b24 a5 b4 b17 a12 b21 a2",
        ),
        (
            "changed",
            {"a": 1, "b": 1, "d": 2},
            {"lanes": 2, "repeats": 2},
            [34, 15, 10],
            "b5 b5 d1 d41 d41 d40 d1 d15 d15 d40 a21 a21 a2 a2 a7 b26 b26 a14",
        ),
        (
            "within a pool",
            {"a": 1, "b": 0, "c": 1},
            {"group_by": "size"},
            [7, 11, 0],
            "a4 b4 b23 b1 b12 b9 b10 b7 a7 b29 a15 b26 c4 c1 a12 c1 a1 a12",
        ),
    ):
        feed = Feed(mixture(weights), 6, seed=0, **options).restore(states[name], "mixture")
        assert (list(feed.consumed(0).values()), text(by_position(feed, 3))) == (consumed, rows)
