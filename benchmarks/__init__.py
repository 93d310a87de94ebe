"""Benchmarks. `python -m benchmarks` runs those of cost; each module also runs by itself."""
