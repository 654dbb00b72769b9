"""Tabular and linear TD control."""
