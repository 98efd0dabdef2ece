"""Pre-trains a small Transformer on packed documents, and reports its validation perplexity.

python examples/language_model.py --tokens=corpus.bin [--dtype=uint16 --eos=50256] [--num_gpus=2]

--tokens is Megatron's .bin with its .idx, or a flat file. A token attends only to those before
it in its own segment, so the documents that share a row do not see each other. The perplexity
counts each held-out token once, whatever --test_batch_size and --num_gpus are.
"""

import math
from typing import Any

from absl import flags

import towerfeed
from towerfeed.flags import program

TOKENS = flags.DEFINE_list("tokens", None, "Token files.", required=True)
DTYPE = flags.DEFINE_string("dtype", None, "The type of a flat file's tokens.")
EOS = flags.DEFINE_integer("eos", None, "The token that ends a document in a flat file.")
VOCABULARY = flags.DEFINE_integer("vocabulary", 50257, "One more than the highest token.", 2)
LENGTH = flags.DEFINE_integer("length", 128, "Tokens in a row.", 2)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 8, "Rows in a training step.")
TEST_BATCH_SIZE = flags.DEFINE_integer("test_batch_size", 8, "Rows in a validation step.")
NUM_GPUS = flags.DEFINE_integer("num_gpus", 0, "Towers; 0 is one on the CPU.")
STEPS = flags.DEFINE_integer("steps", 300, "Training steps.", 0)
WIDTH, HEADS, BLOCKS = 64, 4, 2


def transformer(vocabulary: int, length: int) -> Any:
    import keras
    from keras import layers, ops

    inputs = {
        n: keras.Input((length,), dtype="int32", name=n)
        for n in ("tokens", "segment_ids", "positions")
    }
    segments = inputs["segment_ids"]
    together = ops.equal(ops.expand_dims(segments, 2), ops.expand_dims(segments, 1))
    x = layers.Embedding(vocabulary, WIDTH)(inputs["tokens"])
    x += layers.Embedding(length, WIDTH)(inputs["positions"])
    for _ in range(BLOCKS):
        normed, attend = layers.LayerNormalization()(x), layers.MultiHeadAttention(HEADS, 16)
        x += attend(normed, normed, attention_mask=together, use_causal_mask=True)
        hidden = layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x))
        x += layers.Dense(WIDTH)(hidden)
    return keras.Model(inputs, layers.Dense(vocabulary)(layers.LayerNormalization()(x)))


def main() -> None:
    documents = towerfeed.from_token_file(TOKENS.value, DTYPE.value, EOS.value)
    train, held_out = (
        towerfeed.pack(part, LENGTH.value, targets=True)
        for part in towerfeed.split(documents, 0.05)
    )
    feed = towerfeed.Feed(train, BATCH_SIZE.value, NUM_GPUS.value, seed=1)
    test = feed.for_evaluation(held_out, batch_size=TEST_BATCH_SIZE.value)
    program.start_tensorflow(NUM_GPUS.value)
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(1)
    model, optimizer = transformer(VOCABULARY.value, LENGTH.value), keras.optimizers.Adam(2e-3)
    optimizer.build(model.trainable_variables)
    devices = [tower["tokens"].device for tower in next(feed.towers())]

    @tf.function
    def totals(towers: list[dict[str, Any]]) -> tuple[Any, Any]:
        """A step's summed loss, and its number of targets. Padding rows have none."""
        losses, counts = [], []
        for device, tower in zip(devices, towers, strict=True):
            with tf.device(device):
                real = tower["targets"] >= 0
                logits = model({name: tower[name] for name in model.input})
                each = tf.nn.sparse_softmax_cross_entropy_with_logits(
                    tf.maximum(tower["targets"], 0), logits
                )
                losses.append(tf.reduce_sum(tf.where(real, each, 0)))
                counts.append(tf.reduce_sum(tf.cast(real, tf.float32)))
        return tf.add_n(losses), tf.add_n(counts)

    @tf.function
    def train_step(towers: list[dict[str, Any]]) -> Any:
        with tf.GradientTape() as tape:
            total, count = totals(towers)
            loss = total / tf.maximum(count, 1)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    for step, towers in zip(range(1, STEPS.value + 1), feed.towers(), strict=False):
        loss = train_step(towers)
        if step % 50 == 0:
            print(f"step {step} loss {float(loss):.3f}", flush=True)
    results = [tuple(map(float, totals(towers))) for towers in test.towers()]
    total, count = map(math.fsum, zip(*results, strict=True))
    print(f"validation perplexity {math.exp(total / max(1, count)):.3f} on {count:.0f} tokens")


if __name__ == "__main__":
    program.run(main, __doc__)
