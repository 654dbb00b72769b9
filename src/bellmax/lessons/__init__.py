"""Small experiments that each demonstrate one concept. They train agents through the public API only."""
