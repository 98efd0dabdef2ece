"""The kinds of column, and the containers that hold their rows."""
