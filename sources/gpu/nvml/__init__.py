"""Readings from NVIDIA's driver."""
