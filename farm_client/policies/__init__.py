"""`Policy`, and the export of torch modules and ONNX models for it."""
