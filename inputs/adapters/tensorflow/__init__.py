"""The tf.data, tower, strategy and Keras views of a feed."""
