"""What `check`, `export` and `doctor` do."""
