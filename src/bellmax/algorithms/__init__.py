"""Each algorithm's agent class, settings and builder, and the registry that finds them by name."""
