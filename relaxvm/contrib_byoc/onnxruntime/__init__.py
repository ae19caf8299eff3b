"""ONNX Runtime, for the nodes that relaxvm cannot compile."""
