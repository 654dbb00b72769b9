"""Backgammon without the doubling cube, and the TD-Gammon agent. See docs/backgammon.md."""
