"""The record store: TFRecord shards, and a manifest that makes them whole and seekable."""
