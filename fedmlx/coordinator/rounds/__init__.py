"""The decisions of a round. Nothing here does I/O, and events are the only way in."""
