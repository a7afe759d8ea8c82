"""`fedmlx.toml`: its tables, and how they are read and checked."""

from fedmlx.config.parsing import FILE, load, parse
from fedmlx.config.tables import Config

__all__ = ["FILE", "Config", "load", "parse"]
