"""Measuring on the hosts of a Dask cluster."""
