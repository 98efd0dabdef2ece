"""The Producer, which owns all threads, buffers and read-ahead. It needs only NumPy."""
