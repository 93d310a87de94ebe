"""Checks the GPU figures on real hardware, or on the simulation where there is none."""
