"""Resolves a declaration against its model, once: fields and relations."""
