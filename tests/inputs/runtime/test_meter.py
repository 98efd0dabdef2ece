"""The clock here is a counter, so no test is timed."""

import itertools
import types

import numpy as np
import pytest

import towerfeed
from towerfeed import Feed
from towerfeed.inputs.adapters import steps as adapter
from towerfeed.inputs.runtime import meter, producer


@pytest.fixture
def clock(monkeypatch):
    """Each call that a consumer takes costs it one second."""
    time = types.SimpleNamespace(now=1.0)
    time.perf_counter = lambda: time.now
    take = producer.Producer.take

    def slow_take(self):
        time.now += 1
        return take(self)

    for module in (meter, adapter):
        monkeypatch.setattr(module, "time", time)
    monkeypatch.setattr(producer.Producer, "take", slow_take)
    monkeypatch.setattr(producer, "_CALL_STEPS", 1)
    return time


@pytest.mark.parametrize(("work", "share", "complaints"), [(9, 0.1, 0), (3, 0.25, 1)])
def test_a_consumer_that_waits_over_a_fifth_of_its_time_is_told_once(
    clock, caplog, work, share, complaints
):
    feed = Feed(towerfeed.from_arrays({"x": np.arange(9)}), 2, seed=1)
    assert feed.stats() == {"steps": 0, "waiting_share": 0}
    for count in (30, 11):
        for _ in itertools.islice(feed, count):
            clock.now += work
        assert feed.stats() == {"steps": count, "waiting_share": pytest.approx(share)}
    assert caplog.text.count("25% of its time waiting") == complaints


@pytest.mark.parametrize(("cause", "busy"), [("reading", 5), ("transforming", 5), (None, 0.1)])
def test_the_complaint_names_the_cause_if_the_calls_were_busy_enough(clock, cause, busy):
    said = []
    watch = meter.Meter(lambda *complaint: said.append(complaint))
    watch.busy[cause or "reading"] = busy
    for _ in range(4):
        clock.now += 1
        watch.count(1)
    assert said == [(1, cause)]
