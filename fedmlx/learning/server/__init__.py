"""The coordinator's model: checking updates, the fold and the server's step."""
