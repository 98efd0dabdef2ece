"""Steps for the columns of tables."""
