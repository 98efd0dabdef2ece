"""Token files, and windows of tokenised text."""
