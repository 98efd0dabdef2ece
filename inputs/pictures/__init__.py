"""Picture codecs, and resampling."""
