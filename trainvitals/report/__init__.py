"""Reads a run directory and turns it into answers."""
