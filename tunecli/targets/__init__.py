"""Describing a machine, compiling for it and timing on it: a back end for each target."""
