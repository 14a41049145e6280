"""The training step, its objectives and the loops around it."""
