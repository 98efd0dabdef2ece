"""Adds a data set, from outside the package: D/train/CLASS/*.png and D/test/CLASS/*.png.

python examples/add_dataset.py --dataset=folders --data_dir=D
"""

import os
from typing import Any

from network import classifier

import towerfeed
from towerfeed.flags import define_input_flags, feed_from_flags, program


def open_split(data_dir: str, split: str) -> Any:
    classes = towerfeed.from_images(os.path.join(data_dir, "train"), 32).classes
    return towerfeed.from_images(os.path.join(data_dir, split), 32, classes=classes)


towerfeed.register("folders", open_split, towerfeed.Recipe(pad=4, crop=32, flip=True))


def main() -> None:
    train, test = feed_from_flags("train"), feed_from_flags("test")
    model = classifier((32, 32, 3), train.keras().element_spec[1].shape[1])
    model.fit(train.keras(), epochs=2, steps_per_epoch=train.steps_per_epoch, verbose=2)
    _, accuracy = model.evaluate(test.keras(), verbose=0)
    print(f"test accuracy {accuracy:.4f} on {test.num_examples} examples")


if __name__ == "__main__":
    define_input_flags()  # After register, so that --help lists the new name.
    program.run(main, __doc__)
