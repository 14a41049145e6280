"""Whole analyses: tuning on a table, comparisons, experiments and saved models."""
