"""The tools that collections and globals generate."""
