"""Folders of sounds and videos."""
