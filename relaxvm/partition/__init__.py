"""Grouping nodes into the units that become calls."""
