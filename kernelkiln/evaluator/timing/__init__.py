"""How calls are timed, and what is made of the samples."""
