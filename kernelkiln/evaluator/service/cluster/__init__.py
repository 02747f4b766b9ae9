"""Does jobs on a Ray cluster. Importing `pool` or `supervisor` needs the `ray` extra."""
