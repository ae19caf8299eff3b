"""NVIDIA cuBLASLt: matrix multiplication with its bias and ReLU."""
