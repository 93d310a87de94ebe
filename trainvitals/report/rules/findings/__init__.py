"""Things worth acting on. Every module here is loaded, and registers its rules."""
