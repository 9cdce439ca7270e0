"""Read and edit ONNX models, and onnxruntime's `.ort` files."""
