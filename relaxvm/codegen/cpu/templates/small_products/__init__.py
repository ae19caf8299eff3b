"""Matrix products for which a blocked GEMM spends more on packing and edges than on arithmetic."""
