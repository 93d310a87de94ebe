"""Finds what a run could save: exactly with the stopwatch, and by sampling stacks."""
