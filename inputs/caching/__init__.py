"""Computes a source once, piece by piece, and keeps it as records."""
