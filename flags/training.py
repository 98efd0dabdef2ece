"""The input flags of a training binary."""

from typing import Any

from absl import flags

from towerfeed.inputs.catalog import registry
from towerfeed.inputs.catalog.load import Where, load_options
from towerfeed.inputs.catalog.options import NUM_PAIRS, Options
from towerfeed.inputs.feed import Feed
from towerfeed.inputs.transforms.small.recipe import Recipe

_FLAGS: dict[str, tuple[Any, Any, str]] = {
    "dataset": (flags.DEFINE_string, "mnist", "One of: {datasets}."),
    "data_dir": (flags.DEFINE_string, None, "Holds converted records or the raw download."),
    "batch_size": (flags.DEFINE_integer, 128, "Rows in a step, over all towers."),
    "num_gpus": (flags.DEFINE_integer, 0, "Towers; 0 is one on the CPU."),
    "seed": (flags.DEFINE_integer, None, "Decides order and augmentation; drawn if unset."),
    "shift": (flags.DEFINE_integer, None, "Largest random shift; 2, or 4 for MultiMNIST."),
    "pad": (flags.DEFINE_integer, 0, "Width of a zero border."),
    "num_targets": (flags.DEFINE_integer, 1, "Digits an image; 2 is MultiMNIST."),
    "num_pairs": (flags.DEFINE_integer, NUM_PAIRS, "MultiMNIST's pairs for each digit."),
    "validate": (flags.DEFINE_bool, False, "Hold out training rows, and test on those."),
    "shuffled": (flags.DEFINE_bool, False, "Pool train and test, and split them again."),
    "eval_shard": (flags.DEFINE_string, None, "k/n: evaluate only the k-th of n shards."),
    "shuffle_bytes": (flags.DEFINE_integer, None, "Shuffle through windows of this size."),
    "lanes": (flags.DEFINE_integer, None, "Cut epochs in this many runs, for workers to share."),
}


def define_input_flags(flag_values: flags.FlagValues = flags.FLAGS) -> None:
    """Defines the input flags. One that the binary has already defined is used as it is."""
    for name, (define, default, text) in _FLAGS.items():
        if name not in flag_values:
            text = text.format(datasets=", ".join(registry.names()))
            define(name, default, text, flag_values=flag_values)


def options_from_flags(
    split: str, flag_values: flags.FlagValues = flags.FLAGS, **overrides: Any
) -> Options:
    """The flags as options for one split. `--eval_shard` affects evaluation only."""
    if not all(name in flag_values for name in _FLAGS.keys() - {"lanes"}):
        raise ValueError("Call towerfeed.flags.define_input_flags() before the flags are parsed.")
    values = {name: getattr(flag_values, name) for name in _FLAGS if name != "lanes"}
    # A binary may have had a --lanes of its own before this one was added.
    if "lanes" in flag_values and flag_values["lanes"].help == _FLAGS["lanes"][2]:
        values["lanes"] = flag_values.lanes
    if split == "train" and not overrides.get("evaluate"):
        values["eval_shard"] = None
    return Options(split=split, **values | overrides)


def feed_from_flags(
    split: str,
    flag_values: flags.FlagValues = flags.FLAGS,
    *,
    recipe: Recipe | None = None,
    where: Where | None = None,
    **overrides: Any,
) -> Feed:
    """`load`, with its options from the flags unless they are given here."""
    return load_options(options_from_flags(split, flag_values, **overrides), recipe, where)
