"""One module for each lesson: its env, its trial, its figure and its claims."""
