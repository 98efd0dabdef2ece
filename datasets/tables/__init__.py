"""Parquet, Arrow, CSV and LIBSVM files."""
