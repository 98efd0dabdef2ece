"""Recipe: one kernel for small images of one size."""
