"""CSV tables that take new columns cheaply."""
