"""`get_features`, the entry point of the 2017 capsule-network code."""

from typing import Any

from towerfeed.inputs.base.extras import needs
from towerfeed.inputs.base.messages import warn
from towerfeed.inputs.catalog.load import load_options
from towerfeed.inputs.catalog.options import DEFAULT_SHIFT, Options
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.files import storage
from towerfeed.inputs.runtime.planning import check_batching

_eager_calls: set[str] = set()


class Features(list[dict[str, Any]]):
    """One feature dict a tower. `feed` is the Feed behind them."""

    feed: Feed


def get_features(
    split: str,
    total_batch_size: int,
    num_gpus: int,
    data_dir: storage.PathLike,
    num_targets: int,
    dataset: str,
    validate: bool = False,
    evaluate: bool = False,
    seed: int | None = None,
    shuffled: bool = False,
    shift: int = DEFAULT_SHIFT,
    pad: int = 0,
    eval_shard: str | int | tuple[int, int] | None = None,
    *,
    start_step: int = 0,
) -> Features:
    """One feature dict for each tower, tower i on GPU i. The options are those of `load`.

    In a tf.compat.v1 graph the tensors advance on every run, and evaluation ends with
    OutOfRangeError. Eagerly the list holds step `start_step`; iterate `.feed.towers()` for more.

    Raises:
        RuntimeError: Inside tf.function, where a retrace would silently restart the stream.
    """
    with needs("tensorflow"):
        import tensorflow as tf

    from towerfeed.inputs.adapters.tensorflow import towers

    if tf.inside_function():
        raise RuntimeError(
            "get_features cannot run inside tf.function: each retrace would restart the stream. "
            "Iterate towerfeed.load(...).towers() outside it, and pass each step in."
        )
    total, num_gpus = check_batching(total_batch_size, num_gpus, "total_batch_size")
    batch_size = total - total % max(1, num_gpus)
    if batch_size != total:
        warn(
            f"total_batch_size={total} does not divide among {num_gpus} towers, so each step has "
            f"{batch_size} rows."
        )
    options = Options(
        *(dataset, split, data_dir, batch_size, num_gpus, seed, num_targets),
        *(validate, evaluate, shuffled, shift, pad, eval_shard),
    )
    feed = load_options(options)
    padding = feed.steps_per_epoch * batch_size - feed.num_examples
    if feed.evaluate and padding:
        warn(
            f"This evaluation ends with {padding} padding rows. Weight each row by "
            "features['mask'], or they will count as examples."
        )
    features = Features()
    features.feed = feed
    if not tf.executing_eagerly():
        features += towers.graph_towers(feed._resolve(start_step), towers.tower_devices(num_gpus))
        return features
    features += next(feed.towers(start_step), [])
    if not features:
        raise ValueError(
            f"start_step={start_step} is past the {feed.steps_per_epoch} steps of this evaluation."
        )
    call = repr((options, feed.seed, start_step))
    if call in _eager_calls:
        warn(
            "An identical call to get_features gives the same batch again. For the following "
            "steps, iterate get_features(...).feed.towers()."
        )
    _eager_calls.add(call)
    return features
