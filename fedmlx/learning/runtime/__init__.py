"""Where MLX computes: on which thread and device, and for how long."""
