"""A whole model as workloads over named tensors. PyTorch and ONNX both translate into it."""
