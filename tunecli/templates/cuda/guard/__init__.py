"""The guard around a fast kernel on CUDA. `templates/guard.py` explains the rule."""
