"""Choosing which candidates to measure. No TVM."""
