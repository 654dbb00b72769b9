"""The import paths of sb3-contrib's helpers for action masks."""
