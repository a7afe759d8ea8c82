"""Training on a client."""
