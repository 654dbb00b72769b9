"""Generates an HTML report and its figures from run directories."""
