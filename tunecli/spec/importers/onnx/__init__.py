"""ONNX models as workloads. `model.read` is the way in."""
