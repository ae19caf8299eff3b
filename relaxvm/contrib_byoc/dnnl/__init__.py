"""Intel oneDNN: convolution and matrix multiplication on the CPU."""
