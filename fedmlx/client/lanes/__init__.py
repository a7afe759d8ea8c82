"""The lanes in which an agent works."""
