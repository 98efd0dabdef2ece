"""Running users' functions: Python rows to columns, on threads or in processes."""
