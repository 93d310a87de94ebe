"""Events, the bus, the agent runtime, configuration and the plugin registry."""
