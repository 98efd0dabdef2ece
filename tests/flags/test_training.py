import pytest
from absl import flags

import towerfeed
from tests.support import assert_same, python
from tests.tensors import take
from towerfeed.flags import define_input_flags, feed_from_flags


def test_flags_give_the_feeds_that_load_gives(data):
    values = flags.FlagValues()
    flags.DEFINE_integer("batch_size", 6, "The binary's own.", flag_values=values)
    with pytest.raises(ValueError, match="define_input_flags"):
        feed_from_flags("train", values)
    define_input_flags(values)
    given = {"data_dir": data.dir, "seed": 4, "shift": 3, "pad": 1, "validate": True}
    values(["program", "--eval_shard=1/2", *(f"--{name}={value}" for name, value in given.items())])
    for split, shard in (("train", None), ("test", (1, 2))):
        right = towerfeed.load("mnist", split, batch_size=6, eval_shard=shard, **given)
        assert_same(take(feed_from_flags(split, values), 3), take(right, 3))


def test_importing_defines_no_flag_and_leaves_tensorflow_alone():
    program = """
import sys, towerfeed, towerfeed.flags, towerfeed.datasets.mnist, towerfeed.__main__
from absl import flags
print("data_dir" in flags.FLAGS, {"tensorflow", "tensorflow_datasets", "scipy"} & set(sys.modules))
"""
    assert python("-c", program)[0] == "False set()\n"
