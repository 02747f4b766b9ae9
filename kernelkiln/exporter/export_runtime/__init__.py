"""What runs inside an exported package. Each package carries a copy, with its imports made relative."""
