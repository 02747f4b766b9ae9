"""The sources of replies: endpoints, batch files and recordings."""
