"""Convolutions, their gradients, chains of them, and matrix products."""
