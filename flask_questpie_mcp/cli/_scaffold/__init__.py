"""The parts of ``flask mcp scaffold``, which reads an app and drafts code for it."""
