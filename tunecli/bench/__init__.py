"""`tunecli bench`: our kernels timed in turns with a baseline and with peers."""
