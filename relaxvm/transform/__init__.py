"""Passes over the graph IR. Each changes a function's body in place."""
