"""One file for each outside format: bytes to NumPy, with no TensorFlow."""
