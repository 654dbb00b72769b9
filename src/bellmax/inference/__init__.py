"""Prediction and evaluation with a fixed policy."""
