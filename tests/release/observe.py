"""What a source or a feed shows to its user, as a small JSON value."""

import gzip
import hashlib
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np

import towerfeed
from tests.release.recordings import noise

# A recipe computes these, and their floats differ between CPUs. All else is compared exactly.
_PAINTED = ("image", "images", "recons_image", "spare_image", "scan")
_MOST_STEPS = 30


def digest(*parts):
    """A hash of arrays' values and of bytes, in which no two parts can run together."""
    hashes = [hashlib.sha256(part if type(part) is bytes else part.tobytes()) for part in parts]
    return hashlib.sha256(b"".join(one.digest() for one in hashes)).hexdigest()[:16]


def sketch(array):
    """A few floats, each of which moves about as far as `array`'s values do.

    They are some of the values, and sums of all of them under fixed signs.
    """
    flat = array.astype(np.float64).ravel()
    runs = np.array_split(flat * (1.0 - 2 * (noise("signs", len(flat)) & 1)), min(24, len(flat)))
    values = [*(run.sum() / len(run) ** 0.5 for run in runs), *flat[:: len(flat) // 6 + 1]]
    return [round(float(value), 5) for value in values]


def _ragged_rows(part):
    part = part.numpy() if hasattr(part, "row_splits") else part
    return [part[row] for row in range(len(part))]


def column(name, parts, painted=_PAINTED):
    """One key of several batches, alike whether NumPy or TensorFlow held them."""
    if hasattr(parts[0], "offsets") or hasattr(parts[0], "row_splits"):
        rows = [np.asarray(row) for part in parts for row in _ragged_rows(part)]
        lengths = np.array([len(row) for row in rows], np.int64)
        return f"ragged {digest(lengths)} {column(name, [np.concatenate(rows)], ())}"
    if isinstance(parts[0], towerfeed.SparseRows):
        entries = [(part.rows, part.columns, part.values) for part in parts]
    elif hasattr(parts[0], "dense_shape"):
        entries = [(*part.indices.numpy().T, part.values.numpy()) for part in parts]
    elif len({np.shape(part)[1:] for part in parts}) > 1:  # Each step has a width of its own.
        return f"uneven {digest(*(column(name, [part], ()).encode() for part in parts))}"
    else:
        array = np.concatenate([np.asarray(part) for part in parts])
        kind = f"{array.dtype.str[1:]} {list(array.shape)}"
        if array.dtype.kind in "OS":
            return f"{kind} {digest(*array.ravel().tolist())}"
        if name in painted and array.dtype.kind == "f":
            return [kind, *sketch(array)]
        return f"{kind} {digest(array)}" + f" {array[:6].tolist()}" * (name == "index")
    rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
    return f"sparse {values.dtype} {digest(rows.astype('i8'), columns.astype('i8'), values)}"


def columns(batches, painted=_PAINTED):
    batches = list(batches)
    return {
        name: value if isinstance(value, int) else column(name, [b[name] for b in batches], painted)
        for name, value in (batches[0].items() if batches else ())
    }


def steps(feed, count, start_step=0, painted=_PAINTED):
    view = feed.numpy if hasattr(feed, "numpy") else feed.dataset
    return columns(itertools.islice(view(start_step), count), painted)


def stream(feed, state=None, huge=False, painted=_PAINTED):
    """A feed's steps: past an epoch's end, far on, and from `state` (by default, its own)."""
    length = feed.steps_per_epoch
    own = feed.state(length // 2 + (0 if feed.evaluate else 2 * length))
    seen = {
        "sizes": [feed.num_examples, length, feed.batch_size, feed.seed, feed.evaluate],
        "state": own,
        "resumed": steps(feed.restore(state or own), 2, 0, painted),
    }
    if huge:  # Each further place would cost a window of 512 MiB.
        return seen
    seen["steps"] = steps(feed, min(length + 2, _MOST_STEPS), 0, painted)
    if not feed.evaluate:
        seen["far"] = steps(feed, 2, 1000 * length + 1, painted)
    return seen


def contents(source):
    """A source's schema, its rows as `read` gives them, and its attributes."""
    last = len(source) - 1
    schema = towerfeed.Feed(source, 1, evaluate=True).source.schema
    seen = {
        "rows": len(source),
        "schema": {n: [c.shape, c.dtype.str, c.layout, c.sparse] for n, c in schema.items()},
        "read": columns([source.read(np.array([last, 0, last // 2, 0]))]),
    }
    seen |= {n: getattr(source, n) for n in ("classes", "unknown_share") if hasattr(source, n)}
    for name in ("paths", "mask_paths") if hasattr(source, "classes") else ():
        if getattr(source, name, None) is not None:
            seen[name] = ["/".join(Path(path).parts[-2:]) for path in getattr(source, name)]
    return seen


def written(source, **options):
    """What `write_records` stores. The manifest holds `row_bytes` and the fingerprint."""
    with tempfile.TemporaryDirectory() as folder:
        towerfeed.write_records(source, folder, **options)
        manifest = (Path(folder) / "towerfeed-manifest.json").read_bytes()
        shards = sorted(Path(folder).glob("*.tfrecord*"))
        (table,) = json.loads(manifest)["tables"].values()
        seen = {name: table[name] for name in ("row_bytes", "fingerprint")}
        if indexes := sorted(Path(folder).glob("*.index")):
            seen["index"] = digest(*map(Path.read_bytes, indexes))
        if options.get("compression"):  # Compressed bytes, and so the names, depend on zlib.
            return seen | {"shards": digest(*(gzip.decompress(s.read_bytes()) for s in shards))}
        return seen | {"shards": digest(*map(Path.read_bytes, shards)), "all": digest(manifest)}


def differences(found, recorded, where=""):
    """Where two observations differ, in words. Floats may differ by 1e-4."""
    if isinstance(found, dict) and isinstance(recorded, dict):
        for name in {**recorded, **found}:
            yield from differences(found.get(name), recorded.get(name), f"{where}/{name}")
    elif isinstance(found, list) and isinstance(recorded, list) and len(found) == len(recorded):
        pairs = enumerate(zip(found, recorded, strict=True))
        inner = (line for at, pair in pairs for line in differences(*pair, f"{where}[{at}]"))
        yield from itertools.islice(inner, 2)
    elif isinstance(found, float) and isinstance(recorded, float):
        if not abs(found - recorded) <= 1e-4:
            yield f"{where} is {found}, and was {recorded}"
    elif found != recorded:
        yield f"{where} is {found!r}, and was {recorded!r}"


def assert_as_recorded(found, recorded):
    lines = list(differences(json.loads(json.dumps(found)), recorded))
    assert not lines, "\n".join(lines)
