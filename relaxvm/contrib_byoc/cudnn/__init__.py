"""NVIDIA cuDNN: convolution with its bias, residual addition and ReLU."""
