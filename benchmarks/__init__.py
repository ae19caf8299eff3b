"""Speed and accuracy beside ONNX Runtime. Run `python -m benchmarks`."""
