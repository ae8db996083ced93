"""The checks of ``flask mcp check``. Each yields its findings."""
