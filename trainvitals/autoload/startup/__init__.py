"""The folder that `trainvitals run` puts first on a command's PYTHONPATH."""
