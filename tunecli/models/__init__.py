"""Compiling and tuning whole graphs."""
