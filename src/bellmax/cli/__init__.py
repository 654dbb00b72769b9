"""The `bellmax` command."""
