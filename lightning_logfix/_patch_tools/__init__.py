"""Changes other libraries' objects for a while, and lists every such change."""
