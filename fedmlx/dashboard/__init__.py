"""A run in the browser and in Prometheus, read from its state folder alone. It needs no MLX."""
