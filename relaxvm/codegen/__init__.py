"""From fused graphs to kernels and bytecode."""
