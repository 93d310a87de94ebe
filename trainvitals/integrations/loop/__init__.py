"""Plain PyTorch and Fabric loops."""
