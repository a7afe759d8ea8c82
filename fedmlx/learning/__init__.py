"""MLX and NumPy: local training, data, aggregation and optimizers. Knows nothing of networks."""
