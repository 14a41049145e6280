"""Grids, and the map of a trial over settings and seeds."""
