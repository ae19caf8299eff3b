"""Post-training quantization of ONNX models to 8 bits."""
