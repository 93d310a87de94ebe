"""A replacement for Lightning's CSVLogger."""
