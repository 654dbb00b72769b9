"""Rollout workers on Ray, and the loop that trains on their trajectory chunks."""
