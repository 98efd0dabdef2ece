"""What every layer needs: errors, limits, the seeded hash, buffers and threads."""
