"""Predicts the punctuation after each word from three words on either side.

python examples/punctuation.py --train=dev2012 --test=test2011 [--vectors=glove.txt]

Files have a token, a tab and a label on each line, as the IWSLT TED talks do. Without
--vectors, each common training word gets a fixed random vector.
"""

import collections

import keras
import numpy as np
from absl import flags

import towerfeed
from towerfeed.flags import program

CLASSES = ["O", "COMMA", "PERIOD", "QUESTION"]
TRAIN = flags.DEFINE_string("train", None, "Training tokens.", required=True)
TEST = flags.DEFINE_string("test", None, "Test tokens.", required=True)
VECTORS = flags.DEFINE_string("vectors", None, "GloVe or word2vec text.")
EPOCHS = flags.DEFINE_integer("epochs", 4, "Passes over the training tokens.")


def random_vectors(path: str) -> dict[str, np.ndarray]:
    with open(path, encoding="utf-8-sig") as lines:
        counts = collections.Counter(word for line in lines for word in line.split()[:-1])
    rng = np.random.default_rng(0)
    return {word: rng.normal(0, 0.3, 128) for word, _ in counts.most_common(1000)}


def f1(guess: np.ndarray, truth: np.ndarray, label: int) -> float:
    hits = np.sum((guess == label) & (truth == label))
    return 2 * hits / max(1, np.sum(guess == label) + np.sum(truth == label))


def main() -> None:
    vectors = VECTORS.value or random_vectors(TRAIN.value)
    train, test = (towerfeed.from_tokens(p.value, vectors, CLASSES) for p in (TRAIN, TEST))
    keras.utils.set_random_seed(1)
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dropout(0.3)]
    model = keras.Sequential([*layers, keras.layers.Dense(len(CLASSES))])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    feed = towerfeed.Feed(train, batch_size=256, seed=1)
    towerfeed.fit(model, feed, x="features", y="label", epochs=EPOCHS.value, verbose=2)

    batches = towerfeed.Feed(test, batch_size=1024, evaluate=True).keras("features", "label")
    results = [(np.argmax(model(x), 1), y) for x, y, _ in batches]
    guess, truth = map(np.concatenate, zip(*results, strict=True))
    majority = np.full_like(truth, np.bincount(truth).argmax())
    print(f"{'F1':<10}{'model':>8}{'majority':>10}")
    for label, name in enumerate(CLASSES):
        print(f"{name:<10}{f1(guess, truth, label):>8.3f}{f1(majority, truth, label):>10.3f}")
    print(f"{'accuracy':<10}{np.mean(guess == truth):>8.3f}{np.mean(majority == truth):>10.3f}")


if __name__ == "__main__":
    program.run(main, __doc__)
