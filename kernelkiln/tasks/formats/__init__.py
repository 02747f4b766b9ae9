"""Each format that a task can come in, read into the one task type."""
