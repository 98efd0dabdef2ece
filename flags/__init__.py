"""absl flags for training binaries and converters. Importing this defines none."""

from towerfeed.flags.training import define_input_flags, feed_from_flags, options_from_flags

__all__ = ["define_input_flags", "feed_from_flags", "options_from_flags"]
