"""Draws conclusions from a run's totals: the verdict, findings and advice."""
