"""Sources for users' own files."""
