"""The thread, queue and retry around each sink and source."""
