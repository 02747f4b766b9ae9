"""A run in a browser. Views are rendered here, escaped, and the page's script only fetches, sorts and filters them."""
