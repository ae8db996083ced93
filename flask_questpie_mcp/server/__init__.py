"""Serves one message from one client, on any transport.

Follow a call through ``supervisor``, ``flask_request``, ``methods`` and ``pipeline``.
"""
