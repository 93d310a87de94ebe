"""The `trainvitals` command."""
