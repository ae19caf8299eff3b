"""Imports PyTorch's exported programs, through PyTorch's own translation to ONNX."""
