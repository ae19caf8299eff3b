"""Loads and runs executables. Nothing here imports onnx or the compiler."""
