"""The sources of replies: endpoints, commands, batch files and recordings."""
