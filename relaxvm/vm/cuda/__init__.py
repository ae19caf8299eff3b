"""The CUDA device: memory, launches, events and graphs, through the driver's API."""
