"""Plants a cause in a real training job, and checks what the report says of it."""
