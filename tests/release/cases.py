"""The kinds of case. Each is a function of a release's files and of what was recorded, if any."""

from tests.release import observe
from towerfeed import Feed


def _state(recorded, view):
    return recorded and recorded[view]["state"]


def small(make):
    def case(files, recorded):
        # A source of its own for each view, as a source that has been loaded may act otherwise.
        training, evaluation = Feed(make(files), 8, seed=7), Feed(make(files), 8, evaluate=True)
        return observe.contents(make(files)) | {
            "written": observe.written(make(files)),
            "training": observe.stream(training, _state(recorded, "training")),
            "evaluation": observe.stream(evaluation, _state(recorded, "evaluation")),
        }

    return case


def in_windows(make):
    def case(files, recorded):
        source = make(files)
        feed = Feed(
            source, len(source) // 5, seed=7, shuffle_bytes=1 if len(source) > 99 else 2**21
        )
        return {"training": observe.stream(feed, _state(recorded, "training"))}

    return case


def huge(make):
    def case(files, recorded):
        feed = Feed(make(files), 4, seed=7)
        return {"training": observe.stream(feed, _state(recorded, "training"), huge=True)}

    return case


def streamed(make):
    return lambda files, recorded: {"feed": observe.stream(make(files), _state(recorded, "feed"))}


def stored(make, options):
    return lambda files, _: observe.written(make(files), **options)


def feed_of(make, batch_size=8, **options):
    options = options if options.get("evaluate") else {"seed": 7} | options
    return lambda files: Feed(make(files), batch_size, **options)


def in_lanes(make):
    """Whole epochs in windows of one unit or block, in windows of a few, and in lanes."""

    def case(files, recorded):
        source = make(files)
        rows = len(source) // 20 * 4 + 4
        feeds = {
            "least": Feed(source, rows, seed=7, shuffle_bytes=1),
            "windows": Feed(source, rows, seed=7, shuffle_bytes=140_000),
            "lanes": Feed(source, rows, seed=7, lanes=2, shuffle_bytes=280_000),
        }
        return {name: observe.stream(feed, _state(recorded, name)) for name, feed in feeds.items()}

    return case


def drawn(make):
    """A feed of photo steps, with what they drew."""

    def case(files, recorded):
        feed = make(files)
        seen = observe.stream(feed, _state(recorded, "feed"), painted=("image", "second", "label"))
        return {"feed": seen, "draws": [row["draws"] for row in feed.explain(0)[:3]]}

    return case


def restored(make):
    """Only a state, which holds a hash of the units and of the recipe. No rows are read."""

    def case(files, recorded):
        feed = make(files)
        state = feed.state(3)
        return {
            "state": state,
            "again": feed.restore(recorded["state"] if recorded else state).state(0),
        }

    return case
