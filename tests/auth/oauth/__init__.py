"""The app as an OAuth resource server."""
