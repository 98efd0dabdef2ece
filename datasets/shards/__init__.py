"""Shards that are read through an index: TFRecords, tars and TFDS."""
