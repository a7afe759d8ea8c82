"""The lora template. Its task is part of fedmlx, so only its configuration is copied out."""
