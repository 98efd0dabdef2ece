"""The tf.data, tower, strategy and Keras views of a feed."""

from towerfeed.inputs.base.checks import optional

optional("tensorflow", "tensorflow")
