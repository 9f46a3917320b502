"""Operators of detection and counting networks."""
