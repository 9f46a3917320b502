"""Convolution by the plain sum, and chains of layers."""
