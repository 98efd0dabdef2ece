"""Feeds: a source, a recipe and a seed."""

from __future__ import annotations

import copy
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from towerfeed.inputs import state as states
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.errors import DataError
from towerfeed.inputs.base.messages import log
from towerfeed.inputs.columns.schema import MAX_ROWS
from towerfeed.inputs.runtime.render import Renderer
from towerfeed.inputs.runtime.schedule import MAX_BATCH_BYTES, MAX_BATCH_ROWS, Schedule, Shard
from towerfeed.inputs.sources.source import Source, as_source
from towerfeed.inputs.transforms.recipe import Recipe

if TYPE_CHECKING:  # TensorFlow is imported by the methods that need it.
    import tensorflow as tf

MAX_TOWERS = 1024


def check_batching(batch_size: int, num_gpus: int, name: str = "batch_size") -> tuple[int, int]:
    num_gpus = integer("num_gpus", num_gpus, 0, MAX_TOWERS)
    return integer(name, batch_size, max(1, num_gpus), MAX_BATCH_ROWS), num_gpus


class Feed:
    """A stream of batches that depends only on the data, the options and the seed.

    Args:
        source: Anything with `len()`, a `schema` and `read(rows)`.
        batch_size: Rows in a step, over all towers.
        num_gpus: Towers; 0 is one on the CPU.
        seed: Any integer. None draws one for training, and is 0 for evaluation.
        evaluate: One pass in stored order with no random augmentation, padded to whole steps.
        eval_shard: (k, n) or "k/n", to evaluate only the k-th of n runs of rows.
        recipe: What to do to the source's image column, if anything.
        shuffle_bytes: Shuffle through windows of this size, even if the source fits in memory.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int = 128,
        num_gpus: int = 0,
        seed: int | None = None,
        evaluate: bool = False,
        eval_shard: str | tuple[int, int] | Shard | None = None,
        recipe: Recipe | None = None,
        *,
        shuffle_bytes: int | None = None,
        _renderer: Renderer | None = None,
        _options: Mapping[str, Any] | None = None,
    ) -> None:
        batch_size, self.num_gpus = check_batching(batch_size, num_gpus)
        if batch_size % max(1, self.num_gpus):
            raise ValueError(
                f"batch_size={batch_size} does not divide among num_gpus={num_gpus} towers. "
                f"Use a multiple of {num_gpus}."
            )
        if eval_shard is not None and not evaluate:
            raise ValueError(
                "eval_shard applies only to evaluation. Drop it, or set evaluate=True."
            )
        if shuffle_bytes is not None:
            shuffle_bytes = integer("shuffle_bytes", shuffle_bytes, 1, 2**40)
        source = as_source(source)
        if not 0 < len(source) <= MAX_ROWS:
            raise DataError(f"{source.name} has {len(source)} rows; a feed needs from 1 to 2**48.")
        self._drawn = seed is None and not evaluate
        if self._drawn:
            seed = secrets.randbits(32)
            log.warning("No seed was given. Pass seed=%d to repeat this run.", seed)
        if evaluate and not isinstance(eval_shard, Shard):
            eval_shard = Shard.parse(eval_shard, len(source))
        self._schedule = Schedule(
            source,
            _renderer or Renderer(source.schema, recipe, bool(evaluate)),
            batch_size,
            integer("seed", 0 if seed is None else seed, None),
            shuffle_bytes,
            eval_shard if isinstance(eval_shard, Shard) else None,
        )
        if batch_size * self._schedule.row_bytes > MAX_BATCH_BYTES:
            raise ValueError(
                f"batch_size={batch_size} rows of {self._schedule.row_bytes} bytes pass the limit "
                f"of {MAX_BATCH_BYTES >> 30} GiB a step. Lower batch_size."
            )
        # This loads a source that fits in memory, so that its errors come now.
        self._epoch_length = self._schedule.open_stream().epoch_length
        self._options = dict(_options or {})
        self._maps: tuple[Callable[..., Any], ...] = ()
        self._restored = False

    def __repr__(self) -> str:
        kind = "evaluation" if self.evaluate else f"training, seed {self.seed}"
        return f"<Feed of {self.source.name}: {kind}, batches of {self.batch_size}>"

    @property
    def source(self) -> Source:
        return self._schedule.source

    @property
    def seed(self) -> int:
        return self._schedule.seed

    @property
    def batch_size(self) -> int:
        return self._schedule.batch_size

    @property
    def evaluate(self) -> bool:
        return self._schedule.shard is not None

    @property
    def num_examples(self) -> int:
        """Rows in an epoch, or real rows in this evaluation shard."""
        shard = self._schedule.shard
        return shard.stop - shard.start if shard else self._epoch_length

    @property
    def steps_per_epoch(self) -> int:
        """Steps that cover an epoch, rounded up. It is the same for every evaluation shard."""
        shard = self._schedule.shard
        return -(-(shard.span if shard else self._epoch_length) // self.batch_size)

    def _schedule_from(self, start_step: int) -> Schedule:
        if self._restored and start_step:
            raise ValueError(
                f"This feed was restored, so its step 0 is already the next unseen example. "
                f"Drop start_step={start_step}."
            )
        return self._schedule.after(start_step)

    def map(self, fn: Callable[[dict[str, Any], Any], dict[str, Any]]) -> Feed:
        """A feed that applies `fn(batch, seeds)` to each whole step, before towers get it.

        `fn` is traced by TensorFlow. `seeds` is int64 [rows, 2], for `tf.random.stateless_*`;
        a row's seed depends only on the feed's seed and the row's position in the stream.
        """
        if not callable(fn):
            raise ValueError(f"feed.map takes a function of (batch, seeds), not {fn!r}.")
        feed = copy.copy(self)
        feed._maps = (*self._maps, fn)
        return feed

    def dataset(self, start_step: int = 0) -> tf.data.Dataset:
        """Dicts of whole steps: endless for training, one pass for evaluation."""
        import tensorflow as tf

        from towerfeed.inputs.adapters.tensorflow import dataset as tfdata
        from towerfeed.inputs.adapters.tensorflow import stepping

        pipeline = tfdata.global_batches(self._schedule_from(start_step), self._maps)
        return stepping.Batches(pipeline) if tf.executing_eagerly() else pipeline.dataset

    def towers(self, start_step: int = 0) -> Iterator[list[dict[str, Any]]]:
        """For each step, a list of one dict a tower, on the towers' devices. Eager mode only."""
        import tensorflow as tf

        from towerfeed.inputs.adapters.tensorflow import towers

        if not tf.executing_eagerly():
            raise RuntimeError(
                "feed.towers() is a Python iterator. Call it outside tf.function and pass each "
                "step in; in a tf.compat.v1 graph, use get_features."
            )
        devices = towers.tower_devices(self.num_gpus)
        return towers.eager_towers(self._schedule_from(start_step), self._maps, devices)

    def distribute(self, strategy: tf.distribute.Strategy, start_step: int = 0) -> Any:
        """A distributed dataset: replica i gets slice i. Every worker must make this call."""
        from towerfeed.inputs.adapters.tensorflow import distribute as workers

        schedule = self._schedule_from(start_step)

        def describe() -> dict[str, Any]:
            return states.save(schedule, self._options) | {
                "seed": None if self._drawn else str(self.seed)[:200],
                "batch_size": self.batch_size,
                "the number of feed.map functions": len(self._maps),
            }

        return workers.distribute(schedule, self._maps, strategy, describe)

    def keras(self, x: Any = "images", y: Any = "labels", start_step: int = 0) -> tf.data.Dataset:
        """(x, y, sample_weight) for Keras, with images channels last.

        `x` and `y` are keys, or tuples or dicts of keys. Training never ends, so give `fit`
        `steps_per_epoch=feed.steps_per_epoch`. Evaluation ends with a short batch, not a padded
        one, which makes the loss and every metric that Keras reports exact.
        """
        from towerfeed.inputs.adapters.tensorflow.keras import keras_batches

        return keras_batches(self._schedule_from(start_step), self._maps, x, y, self.num_gpus)

    def state(self, steps_done: int) -> dict[str, Any]:
        """A small JSON dict for `restore`, after `steps_done` steps from this feed's step 0."""
        return states.save(self._schedule.after(steps_done, "steps_done"), self._options)

    def restore(self, state: Mapping[str, Any]) -> Feed:
        """A feed with the saved seed, whose step 0 starts at the first example not yet seen.

        Raises:
            ValueError: The data or options differ. Paths, batch size and device count may.
        """
        feed = copy.copy(self)
        feed._schedule = states.resume(self._schedule, self._options, state)
        feed._restored, feed._drawn = True, False
        return feed
