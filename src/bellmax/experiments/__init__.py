"""Whole runs: resuming, and batches of seeds on a process pool."""
