"""The run directory: its layout, who writes to it, and what must stay out of it."""
