"""What a run could save. Each cause is one pure function, marked with `@cost`."""
