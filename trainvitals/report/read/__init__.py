"""Finds a run's files and streams their events."""
