"""Transports. Each turns its input into a ``Message`` and a ``Client``."""
