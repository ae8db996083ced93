"""Collections over SQLAlchemy. This package does not depend on MCP."""
