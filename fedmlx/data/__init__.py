"""Clients' files as arrays: their schema, the readers, and splits for a simulation."""
