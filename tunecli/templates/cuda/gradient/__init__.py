"""The gradient of a convolution's weight."""
