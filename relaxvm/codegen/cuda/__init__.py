"""TIR for GPUs, and its way to machine code through CUDA C and NVRTC."""
