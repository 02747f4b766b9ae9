"""Shows a run in the terminal, as JSON and CSV, and in a browser."""
