"""The kernel compiler, and the seeded permutation that is written in it."""
