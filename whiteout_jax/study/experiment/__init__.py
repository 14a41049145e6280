"""Experiments that a TOML file describes."""
