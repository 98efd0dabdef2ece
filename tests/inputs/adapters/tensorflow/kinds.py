"""Feeds that several views' tests share. Importing this sets up no devices."""

import dataclasses

import ml_dtypes
import numpy as np
import tensorflow as tf

import towerfeed
from towerfeed import transforms as T
from towerfeed.inputs.transforms.transform import Step, Transform


class EveryKind:
    """A source with a column of each kind, whose values follow from the row."""

    schema = {  # noqa: RUF012
        "sparse": towerfeed.Column((5,), np.float32, sparse=True),
        "ragged": towerfeed.Column((None,), np.int32),
        "text": towerfeed.Column((), object),
        "half": towerfeed.Column((), np.float32),
        "label": towerfeed.Column((), np.int32),
    }

    def __len__(self):
        return 22

    def read(self, rows):
        lengths = rows % 3
        return {
            "sparse": towerfeed.SparseRows(np.arange(len(rows) + 1), rows % 5, rows.astype("f4")),
            "ragged": towerfeed.Ragged(
                rows.repeat(lengths).astype("i4"), np.r_[0, lengths.cumsum()]
            ),
            "text": np.array([b"%d" % row for row in rows], object),
            "half": rows.astype("f4"),
            "label": lengths.astype("i4"),
        }


@dataclasses.dataclass(frozen=True)
class Decoding(Step, Transform):
    """Acts as a photo's recipe can: it fails on the `bad` rows, and gives `half` as bfloat16."""

    bad: tuple = ()

    def bind(self, context):
        half = (
            {"half": towerfeed.Column((), ml_dtypes.bfloat16)} if "half" in context.schema else {}
        )
        vars(self)["schema"] = context.schema | half
        return self

    def __call__(self, rows):
        if "half" in self.schema:
            rows = rows.replace({"half": rows["half"].astype(ml_dtypes.bfloat16)})
        failed = np.flatnonzero(np.isin(rows.stored, self.bad))
        return rows.without_failed({row: towerfeed.DataError("damaged") for row in failed})


def check_rows(rows, sparse, ragged, text, half):
    """Tensors of EveryKind's columns must hold these rows."""
    np.testing.assert_array_equal(tf.sparse.to_dense(sparse), np.eye(5)[rows % 5] * rows[:, None])
    assert ragged.to_list() == [[row] * (row % 3) for row in rows]
    assert half.dtype == ml_dtypes.bfloat16
    assert list(map(int, text.numpy())) == half.numpy().tolist() == rows.tolist()


def _chunk(number):
    return [{"x": np.full(3, 100 * number + row)} for row in range(5)]


def spread_feeds(folder):
    """Feeds of which a worker reads only its share. `folder` holds `photos`."""
    chunks = towerfeed.from_generator(_chunk, range(96), 5)
    recipe = [T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.Normalize(dtype="bfloat16")]
    return {
        "lanes": towerfeed.Feed(chunks, 12, seed=7, lanes=6),
        "photos": towerfeed.Feed(
            towerfeed.from_images(folder / "photos"), 12, seed=7, recipe=recipe
        ),
    }
