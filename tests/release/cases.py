"""The recorded cases that need no TensorFlow: {name: function of (Files, what was recorded)}."""

from tests.release import feeds, observe, sources
from towerfeed import Feed


def _state(recorded, view):
    return recorded and recorded[view]["state"]


def _small(make):
    def case(files, recorded):
        # A source of its own for each view, as a source that has been loaded may act otherwise.
        training, evaluation = Feed(make(files), 8, seed=7), Feed(make(files), 8, evaluate=True)
        return observe.contents(make(files)) | {
            "written": observe.written(make(files)),
            "training": observe.stream(training, _state(recorded, "training")),
            "evaluation": observe.stream(evaluation, _state(recorded, "evaluation")),
        }

    return case


def _in_windows(make):
    def case(files, recorded):
        source = make(files)
        feed = Feed(
            source, len(source) // 5, seed=7, shuffle_bytes=1 if len(source) > 99 else 2**21
        )
        return {"training": observe.stream(feed, _state(recorded, "training"))}

    return case


def _huge(make):
    def case(files, recorded):
        feed = Feed(make(files), 4, seed=7)
        return {"training": observe.stream(feed, _state(recorded, "training"), huge=True)}

    return case


def _feed(make):
    return lambda files, recorded: {"feed": observe.stream(make(files), _state(recorded, "feed"))}


def _stored(make, options):
    return lambda files, _: observe.written(make(files), **options)


CASES = {
    **{name: _small(make) for name, make in sources.SMALL.items()},
    **{name: _in_windows(make) for name, make in sources.BLOCKS.items()},
    **{name: _huge(make) for name, make in sources.HUGE.items()},
    **{f"writing {name}": _stored(*how) for name, how in sources.STORED.items()},
    **{name: _feed(make) for name, make in (feeds.OPTIONS | feeds.LOADED).items()},
}
