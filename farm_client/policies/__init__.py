"""The export of torch modules and ONNX models for a `Policy`."""
