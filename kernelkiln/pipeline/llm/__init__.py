"""Gets replies from an `endpoint`, a `command`, `batch` files or `recorded` runs. `routes` picks a model's client."""
