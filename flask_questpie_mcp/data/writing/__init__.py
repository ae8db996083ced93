"""``create``, ``update``, ``delete``, ``link`` and ``unlink``."""
