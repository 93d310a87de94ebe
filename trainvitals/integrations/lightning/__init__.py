"""PyTorch Lightning, under either of its package names."""
