"""Flow control for transfers: which chunks travel, and when. Nothing here does I/O."""
