"""oneDNN's benchdnn files as workloads. `batch.read` is the way in."""
