"""Traces functions, rearranges them for speed, and compiles each distinct program once."""
