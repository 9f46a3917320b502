"""Tuning: a plan for each workload, its search, and the run over all of them."""
