"""Says in words what holds a kernel back."""
