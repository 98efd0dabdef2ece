"""Feeds: a source, a recipe and a seed."""

from __future__ import annotations

import copy
import dataclasses
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy.typing as npt

from towerfeed.inputs import state as states
from towerfeed.inputs.adapters.numpy import open_steps
from towerfeed.inputs.adapters.resolved import MapFunction, Monitor, ResolvedFeed
from towerfeed.inputs.adapters.torch.loader import Loader
from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.messages import log, warn
from towerfeed.inputs.runtime.consumed import consumed
from towerfeed.inputs.runtime.planning import FeedOptions, plan
from towerfeed.inputs.runtime.schedule import Slices
from towerfeed.inputs.sampling.opening import open_stream
from towerfeed.inputs.sources.source import Source
from towerfeed.inputs.sources.user_source import SourceLike, as_source
from towerfeed.inputs.transforms.transform import Step

if TYPE_CHECKING:  # Each framework is imported by the methods that need it.
    import tensorflow as tf
    from jax import Array
    from matplotlib.figure import Figure

    from towerfeed.inputs.adapters.jax import ShardingLike
    from towerfeed.inputs.adapters.tensorflow.keras import Keys
    from towerfeed.inputs.adapters.torch.loader import Collated, DeviceLike
    from towerfeed.inputs.adapters.torch.tensors import Tensors


class Feed:
    """A stream of batches that depends only on the data, the options and the seed.

    Args:
        source: Anything with `len()`, a `schema` and `read(rows)`.
        batch_size: Rows in a step, over all devices and processes.
        num_gpus: TensorFlow's towers; 0 is one on the CPU. PyTorch and JAX do not use it.
        seed: Any integer. None draws one for training, and is 0 for evaluation.
        evaluate: One pass in stored order with no random augmentation, padded to whole steps.
        eval_shard: (k, n) or "k/n", to evaluate only the k-th of n runs of rows.
        recipe: A Recipe, a step from `towerfeed.transforms`, or a list of them.
        shuffle_bytes: Shuffle through windows of this size, even if the source fits in memory.
        lanes: Cut each epoch into this many runs, so that each worker reads only its own.
        weights: One number a row. Rows are drawn in proportion to them.
        balance: The key of a column whose classes are all to come equally often.
        group_by_length: The key of a ragged column. Each step gets rows of like length.
        on_error: "mask" makes a row that cannot be decoded a padding row, with a warning.
        shuffle: False trains in stored order, endlessly.
        repeats: Each drawn row comes this many times running, with draws of its own.
        group_by: A column's key, or one number a row. Each step gets rows that are alike in it.
    """

    def __init__(
        self,
        source: SourceLike,
        batch_size: int = 128,
        num_gpus: int = 0,
        seed: int | None = None,
        evaluate: bool = False,
        eval_shard: str | tuple[int, int] | None = None,
        recipe: Step | Sequence[Step] | None = None,
        *,
        shuffle_bytes: int | None = None,
        lanes: int | None = None,
        weights: npt.ArrayLike | None = None,
        balance: str | None = None,
        group_by_length: str | None = None,
        on_error: str = "raise",
        shuffle: bool = True,
        repeats: int = 1,
        group_by: str | npt.ArrayLike | None = None,
    ) -> None:
        given = locals()
        options = FeedOptions(**{f.name: given[f.name] for f in dataclasses.fields(FeedOptions)})
        self.num_gpus, self._drawn = options.num_gpus, seed is None and not evaluate
        if self._drawn:
            seed = secrets.randbits(32)
            log.warning("No seed was given. Pass seed=%d to repeat this run.", seed)
        seed = integer("seed", 0 if seed is None else seed, None)
        self._schedule = plan(as_source(source), options, seed)
        stream = open_stream(self.source, self._schedule.order)
        for message in stream.advice:
            warn(message)
        self._epoch_length = stream.epoch_length
        self._quick = not (
            stream.loads_windows or stream.singly or self._schedule.chain.needs.all_cores
        )
        self._identity = states.options_of(self._schedule, stream.identity)
        self._first_pool = stream.pool
        self._monitor = Monitor(stream.loads_windows and lanes is None)
        self._options = options.for_evaluation()
        self._maps: tuple[tuple[MapFunction, bool], ...] = ()
        self._restored = False

    def __repr__(self) -> str:
        kind = "evaluation" if self.evaluate else f"training, seed {self.seed}"
        return f"<Feed of {self.source.name}: {kind}, batches of {self.batch_size}>"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.numpy()

    @property
    def source(self) -> Source:
        return self._schedule.source

    @property
    def seed(self) -> int:
        return int(self._schedule.order.seed)

    @property
    def batch_size(self) -> int:
        return self._schedule.batch_size

    @property
    def evaluate(self) -> bool:
        return self._schedule.evaluate

    @property
    def num_examples(self) -> int:
        """Rows in an epoch, or real rows in this evaluation shard."""
        return self._epoch_length

    @property
    def steps_per_epoch(self) -> int:
        """Steps that cover an epoch, rounded up. It is the same for every evaluation shard."""
        span = self._schedule.order.span
        return -(-(span.padded if span else self._epoch_length) // self.batch_size)

    @property
    def _pool(self) -> int:
        """The rows that grouping sorts together. A mixture keeps those of its run's start."""
        past = self._schedule.order.restored
        return (past and past.pool) or self._first_pool

    def _resolve(self, start_step: int = 0) -> ResolvedFeed:
        if self._restored and start_step:
            raise ValueError(
                f"This feed was restored, so its step 0 is already the next unseen example. "
                f"Drop start_step={start_step}."
            )
        return self._resolve_after(start_step)

    def _resolve_after(self, steps: int, name: str = "start_step") -> ResolvedFeed:
        schedule = self._schedule.after(steps, name)
        maps = tuple(
            fn for fn, training_only in self._maps if not (training_only and self.evaluate)
        )

        def describe() -> dict[str, Any]:
            return states.describe(schedule, self._identity, self._pool) | {
                "seed": None if self._drawn else str(self.seed)[:200],
                "batch_size": self.batch_size,
                "on_error": "mask" if schedule.mask_errors else "raise",
                "the number of feed.map functions": len(maps),
            }

        recipe, monitor = self._options.recipe, self._monitor
        return ResolvedFeed(schedule, recipe, maps, monitor, self._quick, self._drawn, describe)

    def _changed(self, **attributes: Any) -> Feed:
        feed = copy.copy(self)
        vars(feed).update(attributes, _monitor=copy.copy(self._monitor))
        return feed

    def map(self, fn: MapFunction, *, training_only: bool = False) -> Feed:
        """A feed that applies `fn(batch, seeds)` to each whole step, before towers get it.

        `fn` is traced by TensorFlow. `seeds` is int64 [rows, 2], for `tf.random.stateless_*`;
        a row's seed depends only on the feed's seed and the row's position in the stream.
        Evaluation skips a function that is `training_only`.
        """
        if not callable(fn):
            raise ValueError(f"feed.map takes a function of (batch, seeds), not {fn!r}.")
        return self._changed(_maps=(*self._maps, (fn, bool(training_only))))

    def for_evaluation(self, source: SourceLike, **changes: Any) -> Feed:
        """An evaluation feed of `source` with this one's recipe, maps, batch size and towers.

        It keeps `lanes` and grouping by a column, and drops the options that only training takes.
        `changes` are arguments of Feed, such as `batch_size` or `eval_shard`.
        """
        return Feed(source, **vars(self._options) | changes)._changed(_maps=self._maps)

    def numpy(
        self, start_step: int = 0, shard: tuple[int, int] | None = None
    ) -> Iterator[dict[str, Any]]:
        """Dicts of writable arrays. With `shard=(rank, world)`, only that slice of each step."""
        return open_steps(self._resolve(start_step), Slices.of_rank(shard))

    def torch(
        self,
        device: DeviceLike = None,
        shard: tuple[int, int] | None = None,
        *,
        long: bool = False,
        collate: Callable[[Tensors], Collated] | None = None,
    ) -> Loader[Collated]:
        """A loader of dicts of tensors, in place of a DataLoader and its DistributedSampler.

        `long` widens integer columns, but for images, to int64. `collate(batch)` runs off the main
        thread on this rank's dict, and the tensors in what it returns go to `device`.
        """
        return Loader(self, device, shard, long=long, collate=collate)

    def jax(self, sharding: ShardingLike = None, start_step: int = 0) -> Iterator[dict[str, Array]]:
        """Dicts of global jax.Arrays, split along axis 0. Every process must make this call."""
        from towerfeed.inputs.adapters.jax import global_steps

        return global_steps(self._resolve(start_step), sharding)

    def dataset(self, start_step: int = 0) -> tf.data.Dataset:
        """Dicts of whole steps: endless for training, one pass for evaluation."""
        from towerfeed.inputs.adapters.tensorflow.dataset import whole_steps

        return whole_steps(self._resolve(start_step))

    def towers(self, start_step: int = 0) -> Iterator[list[dict[str, Any]]]:
        """For each step, a list of one dict a tower, on the towers' devices. Eager mode only."""
        from towerfeed.inputs.adapters.tensorflow.towers import eager_towers

        return eager_towers(self._resolve(start_step), self.num_gpus)

    def distribute(
        self, strategy: tf.distribute.Strategy, start_step: int = 0
    ) -> tf.distribute.DistributedDataset:
        """A distributed dataset: replica i gets slice i. Every worker must make this call."""
        from towerfeed.inputs.adapters.tensorflow.distribute import distribute

        return distribute(self._resolve(start_step), strategy)

    def keras(
        self,
        x: Keys = None,
        y: Keys = None,
        start_step: int = 0,
        *,
        weight: Keys = None,
        transpose: bool | None = None,
    ) -> tf.data.Dataset:
        """Tuples for Keras, with images channels last unless `transpose` is False.

        `x` and `y` are keys, or tuples or dicts of keys: by default `images` and `labels`, else
        `image` and `label` or `segmentation`. `y=()` is no target. `weight` is the key of the
        sample weights, or keys arranged as `y` is. Training never ends, so give `fit`
        `steps_per_epoch=feed.steps_per_epoch`. Evaluation leaves its padding out, which makes
        the loss and every metric that Keras reports exact.
        """
        from towerfeed.inputs.adapters.tensorflow.keras import keras_batches

        return keras_batches(self._resolve(start_step), x, y, weight, transpose, self.num_gpus)

    def state(self, steps_done: int) -> dict[str, Any]:
        """A small JSON dict for `restore`, after `steps_done` steps from this feed's step 0."""
        schedule = self._schedule.after(steps_done, "steps_done")
        return states.save(schedule, self._identity, self._pool)

    def restore(self, state: Mapping[str, Any], allow: str | Sequence[str] = ()) -> Feed:
        """A feed with the saved seed, whose step 0 starts at the first example not yet seen.

        Args:
            allow: What may differ from the saved run: "recipe", "mixture" or both. This feed's
                own then apply from its step 0, and no row is repeated or skipped.

        Raises:
            ValueError: The data or other options differ. Paths, batch size and device count may.
        """
        schedule = states.resume(self._schedule, self._identity, state, allow)
        return self._changed(_schedule=schedule, _restored=True, _drawn=False)

    def consumed(self, steps_done: int) -> dict[str | int, int]:
        """{name: rows} for a mixture's parts, over all restarts and this feed's first steps.

        The parts of mix([Part, ...]) are named by their numbers. Each repeat of a row counts.
        """
        return consumed(self._schedule.after(steps_done, "steps_done"), self._pool)

    def explain(self, step: int) -> list[dict[str, Any]]:
        """For each row of a step, its `index`, its `origin` (its file, or None) and its `draws`."""
        from towerfeed.inputs.inspect.explain import explain

        return explain(self._schedule.after(step, "step"))

    def show(self, step: int = 0) -> Figure:
        """A Matplotlib figure of a step's images, with their masks if they have any."""
        from towerfeed.inputs.inspect.figure import draw

        return draw(self._resolve_after(step, "step"), self.num_gpus, f"step {step}")

    def stats(self) -> dict[str, Any]:
        """`steps` taken from the latest iterator, and its consumer's `waiting_share`."""
        return self._monitor.meter.stats()
