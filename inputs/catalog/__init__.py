"""Data sets by name: the registry, `load`, `get_features` and the capsule keys."""
