"""Worker processes: how they start, talk, are contained and end."""
