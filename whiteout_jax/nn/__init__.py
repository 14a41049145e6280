"""Noise inside Flax models."""
