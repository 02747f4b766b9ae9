"""Renders prompts (`render`, `templates/`) and parses replies (`parse`), without network or run state."""
