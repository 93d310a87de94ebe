"""The report on a `torch.profiler` trace, at the level of kernels."""
