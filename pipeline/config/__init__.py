"""The configuration: YAML, plugins' options, and finding plugins by name."""
