"""What one tuning or benchmark run gave: `tunecli report`, and the table of `bench`."""
