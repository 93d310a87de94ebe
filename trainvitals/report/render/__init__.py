"""Shows a report, in a terminal or as a page."""
