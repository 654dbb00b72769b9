"""The training step, and the loops that alternate env steps with updates."""
