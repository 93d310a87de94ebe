"""Prometheus series, over HTTP or in a file."""
