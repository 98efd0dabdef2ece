"""Steps for video."""
