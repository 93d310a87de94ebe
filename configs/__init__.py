"""Ready-made YAML configurations."""
