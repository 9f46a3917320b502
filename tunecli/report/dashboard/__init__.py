"""How kernels fared over many runs: `tunecli dashboard`."""
