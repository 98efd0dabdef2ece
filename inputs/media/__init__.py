"""Decoding sound and video, with soundfile, soxr and PyAV."""
