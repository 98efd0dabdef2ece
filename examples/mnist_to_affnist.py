"""Trains on MNIST placed at random on 40 x 40, then tests on affNIST, shard by shard.

python examples/mnist_to_affnist.py --mnist_dir=M --affnist_dir=A
"""

from absl import flags
from network import classifier

import towerfeed
from towerfeed.flags import program

MNIST_DIR = flags.DEFINE_string("mnist_dir", None, "Holds MNIST.", required=True)
AFFNIST_DIR = flags.DEFINE_string("affnist_dir", None, "Holds affNIST's test set.", required=True)
EPOCHS = flags.DEFINE_integer("epochs", 2, "Passes over MNIST.")
SHARDS = flags.DEFINE_integer("shards", 4, "Each could as well run on a machine of its own.")


def main() -> None:
    train = towerfeed.load("mnist", "train", MNIST_DIR.value, pad=6, shift=6, seed=1)
    model = classifier((40, 40, 1), 10)
    model.fit(train.keras(), epochs=EPOCHS.value, steps_per_epoch=train.steps_per_epoch, verbose=2)
    right = total = 0
    for k in range(SHARDS.value):
        shard = towerfeed.load("affnist", "test", AFFNIST_DIR.value, eval_shard=(k, SHARDS.value))
        _, accuracy = model.evaluate(shard.keras(), verbose=0)
        print(f"shard {k}: accuracy {accuracy:.4f} on {shard.num_examples} examples")
        right, total = right + round(accuracy * shard.num_examples), total + shard.num_examples
    print(f"test accuracy {right / total:.4f} on {total} examples")


if __name__ == "__main__":
    program.run(main, __doc__)
