"""Files, local or remote: finding, reading and writing them, and what is cached on disk."""
