"""Searches for faster configs of a model's kernels, by measuring them on this machine."""
