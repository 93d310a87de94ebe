"""A model's size."""
