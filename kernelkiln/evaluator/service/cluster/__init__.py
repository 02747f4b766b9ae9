"""The pool of a Ray cluster. Importing `pool`, or what it rests on, needs the `ray` extra."""
