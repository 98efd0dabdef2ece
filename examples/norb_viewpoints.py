"""smallNORB's novel viewpoints: trains on some views of the toys, and tests on the others.

python examples/norb_viewpoints.py --data_dir=D --hold_out=azimuth
"""

from collections.abc import Mapping

import numpy as np
from absl import flags
from network import classifier

import towerfeed
from towerfeed.flags import program

DATA_DIR = flags.DEFINE_string("data_dir", None, "Holds smallNORB.", required=True)
HOLD_OUT = flags.DEFINE_enum("hold_out", "azimuth", ["azimuth", "elevation"], "The kind of view.")
EPOCHS = flags.DEFINE_integer("epochs", 10, "Passes over the familiar views.")


def familiar(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    _, elevation, azimuth, _ = columns["meta"].T  # Azimuth is in tens of degrees.
    return (azimuth >= 30) | (azimuth <= 4) if HOLD_OUT.value == "azimuth" else elevation < 3


def main() -> None:
    train = towerfeed.load("norb", "train", DATA_DIR.value, where=familiar, seed=1)
    model = classifier((32, 32, 2), 5)
    model.fit(train.keras(), epochs=EPOCHS.value, steps_per_epoch=train.steps_per_epoch, verbose=2)
    for name, where in (("familiar", familiar), ("novel", lambda columns: ~familiar(columns))):
        test = towerfeed.load("norb", "test", DATA_DIR.value, where=where)
        _, accuracy = model.evaluate(test.keras(), verbose=0)
        print(f"{name} views: test accuracy {accuracy:.4f} on {test.num_examples} examples")


if __name__ == "__main__":
    program.run(main, __doc__)
