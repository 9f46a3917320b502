"""Convolution with fewer multiplications than the plain sum."""
