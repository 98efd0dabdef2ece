"""The options of `load`, checked once."""

import dataclasses
from typing import Any

from towerfeed.inputs.base.checks import integer
from towerfeed.inputs.base.limits import MAX_SIDE
from towerfeed.inputs.files import storage
from towerfeed.inputs.runtime.planning import check_batching

DEFAULT_SHIFT = 2
PAIR_SHIFT = 4
PAIR_PAD = 4
NUM_PAIRS = 1000


@dataclasses.dataclass(frozen=True)
class Options:
    """See `load`. A `shift` of None is the data set's default."""

    dataset: str
    split: str
    data_dir: Any
    batch_size: int = 128
    num_gpus: int = 0
    seed: int | None = None
    num_targets: int = 1
    validate: bool = False
    evaluate: bool = False
    shuffled: bool = False
    shift: int | None = None
    pad: int = 0
    eval_shard: Any = None
    num_pairs: int = NUM_PAIRS
    shuffle_bytes: int | None = None
    lanes: int | None = None
    shuffle: bool = True
    repeats: int = 1

    def __post_init__(self) -> None:
        if self.split not in ("train", "test"):
            raise ValueError(
                f"split must be 'train' or 'test', not {self.split!r}. For held-out training "
                "rows, use 'test' with validate=True."
            )
        check_batching(self.batch_size, self.num_gpus)
        fields = {
            "evaluate": bool(self.evaluate) or self.split == "test",
            "validate": bool(self.validate),
            "shuffled": bool(self.shuffled),
            "num_targets": integer("num_targets", self.num_targets, 1, 2),
            "num_pairs": integer("num_pairs", self.num_pairs, 1, 10**6),
            "pad": integer("pad", self.pad, 0, MAX_SIDE),
            "shift": None if self.shift is None else integer("shift", self.shift, 0, MAX_SIDE),
            "data_dir": None if self.data_dir is None else storage.normalise(self.data_dir),
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    @property
    def paired(self) -> bool:
        return self.num_targets == 2

    @property
    def shift_in_use(self) -> int:
        default = PAIR_SHIFT if self.paired else DEFAULT_SHIFT
        return default if self.shift is None else self.shift

    @property
    def pad_in_use(self) -> int:
        return self.pad or (PAIR_PAD if self.paired else 0)
