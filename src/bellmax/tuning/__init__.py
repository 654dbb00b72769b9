"""Searches for the settings whose final greedy policy scores best."""
