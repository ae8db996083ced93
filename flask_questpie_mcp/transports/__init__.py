"""The ways in. Each turns its input into a ``Message`` and a ``Client``."""
