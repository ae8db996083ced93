"""Column types: how each one's values are parsed, shown and compared."""
