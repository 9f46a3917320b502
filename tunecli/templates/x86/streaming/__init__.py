"""Kernels that are bound by memory: elementwise operators, pools and copies."""
