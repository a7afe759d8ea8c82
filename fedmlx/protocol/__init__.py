"""Messages, keys, sealing and chunking. No I/O and no MLX."""
