"""The vocabulary in which CUDA kernels are written: launches, memory, instructions, costs."""
