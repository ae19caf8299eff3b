"""The lines of elements that a reduction, a normalization or a running sum combines, and the ways to vectorize them."""
