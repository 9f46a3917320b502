"""Convolution as an implicit matrix product, in float32 and on tensor cores."""
