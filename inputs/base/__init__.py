"""What every layer needs: errors, limits, the seeded hash, storage, buffers, threads, the JIT."""
