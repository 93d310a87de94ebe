class FakeClock:
    """Stands in for a source's `_clock`."""

    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now
