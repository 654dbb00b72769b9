"""Learners: pure functions from a batch of transitions to updated weights."""
