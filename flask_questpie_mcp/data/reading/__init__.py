"""``list``, ``count``, ``get`` and ``aggregate``."""
