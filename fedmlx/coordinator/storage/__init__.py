"""The state folder: all the SQL, and the checkpoints."""
