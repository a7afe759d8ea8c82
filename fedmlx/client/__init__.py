"""The agent that trains on a client."""
