"""GPU readings. What any vendor shares is here, and NVIDIA's own is in `nvml`."""
