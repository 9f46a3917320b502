"""The vocabulary in which x86 kernels are written: vectors, memory, threads, register tiles."""
