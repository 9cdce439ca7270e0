"""Read and edit ONNX, tflite and circle model files. Nothing in this package runs a model."""
