"""Shows a run in a browser. Python renders and escapes each view; the script only fetches, sorts and filters it."""
