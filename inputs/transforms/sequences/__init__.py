"""Steps on ragged columns."""
