"""Scores of a system's output against references."""
