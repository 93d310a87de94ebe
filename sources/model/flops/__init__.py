"""A model's FLOPs and its device's peak, which together give MFU."""
