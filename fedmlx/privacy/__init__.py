"""Differential privacy: clipping and noise, and what they cost."""
