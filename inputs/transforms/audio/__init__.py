"""Steps for sound."""
